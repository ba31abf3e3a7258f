"""Finds a model's folder, on disk or on the Hugging Face hub."""

import glob
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hookspecs import ConfigError
from hookspecs.model_files import read_index, read_json, weight_files
from hookspecs.validation import suggest
from host.common.model_files import has_tokenizer

SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


def find_model(name: str, weights: bool = True, tokenizer: bool = True) -> Path:
    """One that is in the hub's cache needs no network."""

    def check(folder: Path) -> None:
        if not (folder / "config.json").is_file():
            raise ConfigError(_not_a_model(folder, name))
        if weights:
            weight_files(folder)
        if tokenizer and not has_tokenizer(folder):
            raise ConfigError(f"{folder} has no tokenizer.json; name another's with --tokenizer")

    return _find("model", name, check, weights)


def find_tokenizer(name: str) -> Path:
    def check(folder: Path) -> None:
        if not has_tokenizer(folder):
            raise ConfigError(f"--tokenizer {name} has no tokenizer.json")

    return _find("tokenizer", name, check, weights=False)


def _not_a_model(folder: Path, name: str) -> str:
    if (adapter := folder / "adapter_config.json").is_file():
        base = read_json(adapter).get("base_model_name_or_path") or "its base model"
        return (
            f"{name} is a LoRA adapter, not a model; merge it into {base} with PEFT's "
            "merge_and_unload, and serve the saved result"
        )
    inner = sorted(file.parent for file in folder.glob("*/config.json"))
    inner += sorted(file.parent for file in folder.glob("snapshots/*/config.json"))
    hint = f"; did you mean {inner[-1]}?" if inner else ""
    return f"{folder} has no config.json, so it is not a model's folder{hint}"


def _find(what: str, name: str, check: Callable[[Path], None], weights: bool) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        check(path.absolute())
        return path.absolute()
    if path.exists():
        foreign = what == "model" and path.suffix not in (".safetensors", ".json")
        plugin = ", or name a plugin for its format in --plugins" if foreign else ""
        raise ConfigError(f"{name} is a file; give the {what}'s folder{plugin}")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise ConfigError(f"the {what} folder {name} does not exist")

    with suppress(OSError, ValueError, ConfigError):
        check(folder := _snapshot(name, weights, offline=True))
        return folder
    try:
        folder = _snapshot(name, weights, offline=False)
    except ConfigError:
        raise
    except Exception as error:  # The hub's client raises its own errors and its transport's.
        problem = f"{name} is not a folder, and the hub did not give it"
        raise ConfigError(f"{problem}: {_hub_problem(name, error)}") from None
    check(folder)
    return folder


def _snapshot(name: str, weights: bool, offline: bool) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(wanted: list[str], ignored: str | None) -> Path:
        folder = snapshot_download(
            name, allow_patterns=wanted, ignore_patterns=ignored, local_files_only=offline
        )
        return Path(folder)

    folder = fetch([*SMALL_FILES, "model*.safetensors"] if weights else SMALL_FILES, "*/*")
    named = set(read_index(folder).values()) if weights and not offline else set()
    if missing := [glob.escape(file) for file in named if not (folder / file).exists()]:
        fetch(missing, None)
    return folder


def _hub_problem(name: str, error: Exception) -> str:
    from huggingface_hub import constants, errors

    cached = [one.name.removeprefix("models--") for one in Path(constants.HF_HUB_CACHE).glob("m*")]
    hint = suggest(
        name, [one.replace("--", "/") for one in cached if one.replace("--", "/") != name]
    )
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.HFValidationError):
        return f"a Hugging Face id looks like owner/name{hint}"
    if isinstance(error, errors.GatedRepoError):
        return "access is restricted; accept its licence on its page, and run `hf auth login`"
    if status in (401, 403, 404):
        advice = hint or "; check the spelling, or for a private one run `hf auth login`"
        return f"it has no model of that name{advice}"
    if constants.HF_HUB_OFFLINE:
        return f"HF_HUB_OFFLINE is set, and the cache lacks it{hint}"
    if isinstance(error, OSError) and error.strerror:
        return f"downloading it failed: {error.strerror}"
    reason = f"answered with status {status}" if status else "cannot be reached"
    return f"it {reason}{hint or '; check the name and the network, or give a local folder'}"
