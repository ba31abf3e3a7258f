"""Finds a model's folder, on disk or on the Hugging Face hub."""

import glob
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from hookspecs import ConfigError
from hookspecs.model_files import read_index, read_json, read_modules, weight_files
from hookspecs.validation import suggest
from host.common.model_files import has_tokenizer

SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "vocab.txt"]
SINGLE_FILE = "model.safetensors"

Preflight = Callable[[Path, Collection[str]], object]
"""May refuse a model before its download, from its small files and the tensors in its index."""


def find_model(
    name: str,
    weights: bool = True,
    tokenizer: bool = True,
    revision: str | None = None,
    preflight: Preflight = lambda *_: None,
    pools: Callable[[Path], bool] = lambda _: False,
) -> Path:
    """One that is in the hub's cache needs no network.

    `pools` tells from its config.json whether a pooler will read its subfolders too.
    """

    def check_small(folder: Path) -> None:
        if not (folder / "config.json").is_file():
            raise ConfigError(_not_a_model(folder, name))
        if tokenizer and not has_tokenizer(folder):
            raise ConfigError(f"{folder} has no tokenizer.json; name another's with --tokenizer")

    def check(folder: Path) -> None:
        check_small(folder)
        if weights:
            weight_files(folder)

    if folder := _at_hand("model", name, revision, check):
        if not Path(name).expanduser().is_dir() and pools(folder):
            _download_modules(name, folder)
        return folder
    check_small(folder := _download(name, revision))
    if pools(folder):
        _download_modules(name, folder)
    if weights:
        files, tensors = _weights_to_fetch(name, folder)
        preflight(folder, tensors)
        _download(name, folder.name, files)  # A snapshot's name is its commit.
        weight_files(folder)
    return folder


def find_tokenizer(name: str, revision: str | None = None) -> Path:
    def check(folder: Path) -> None:
        if not has_tokenizer(folder):
            raise ConfigError(f"--tokenizer {name} has no tokenizer.json")

    if not (folder := _at_hand("tokenizer", name, revision, check)):
        check(folder := _download(name, revision))
    return folder


def _not_a_model(folder: Path, name: str) -> str:
    if (adapter := folder / "adapter_config.json").is_file():
        base = read_json(adapter).get("base_model_name_or_path") or "its base model"
        return (
            f"{name} is a LoRA adapter, not a model; merge it into {base}, or serve that with the "
            f"LoRA plugin from `host plugins` and --lora-modules NAME={name}"
        )
    inner = sorted(file.parent for file in folder.glob("*/config.json"))
    inner += sorted(file.parent for file in folder.glob("snapshots/*/config.json"))
    hint = f"; did you mean {inner[-1]}?" if inner else ""
    return f"{folder} has no config.json, so it is not a model's folder{hint}"


def _at_hand(
    what: str, name: str, revision: str | None, check: Callable[[Path], None]
) -> Path | None:
    """A local folder, which must pass the check, or one in the hub's cache that does."""
    path = Path(name).expanduser()
    if path.is_dir():
        if revision:
            raise ConfigError(f"--revision is for a model from the hub, and {name} is a folder")
        check(path.absolute())
        return path.absolute()
    if path.exists():
        foreign = what == "model" and path.suffix not in (".safetensors", ".json")
        plugin = ", or name a plugin for its format in --plugins" if foreign else ""
        raise ConfigError(f"{name} is a file; give the {what}'s folder{plugin}")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise ConfigError(f"the {what} folder {name} does not exist")
    with suppress(ConfigError):
        check(folder := _download(name, revision, offline=True))
        return folder
    return None


def _download(
    name: str, revision: str | None, files: Sequence[str] = (), offline: bool = False
) -> Path:
    """Without `files`, the small ones."""
    from huggingface_hub import snapshot_download

    with _asking_hub(name, revision):
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=[glob.escape(file) for file in files] or SMALL_FILES,
            ignore_patterns=None if files else "*/*",
            local_files_only=offline,
        )
    return Path(folder)


def _download_modules(name: str, folder: Path) -> None:
    """What the cache is known to have needs no network."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with disable_progress_bars():
        _download(name, folder.name)  # transformers caches a model without its modules.json.
        paths = [module.path for module in read_modules(folder) if module.path]
        if files := [f"{path}/{file}" for path in paths for file in ("config.json", SINGLE_FILE)]:
            _download(name, folder.name, files)


def _weights_to_fetch(name: str, folder: Path) -> tuple[list[str], list[str]]:
    """The files that `weight_files` will want, and their tensors if an index names them."""
    from huggingface_hub import HfApi

    with _asking_hub(name, folder.name):
        offered = set(HfApi().list_repo_files(name, revision=folder.name))
    index = read_index(folder)
    shards = set(index.values())
    if SINGLE_FILE in offered and not shards & offered:
        return [SINGLE_FILE], []
    if missing := sorted(shards - offered):
        raise ConfigError(f"{name} lacks the shard {missing[0]}, which its index names")
    loose = {file for file in offered if file.endswith(".safetensors") and "/" not in file}
    if not (files := shards or {file for file in loose if file.startswith("model")} or loose):
        raise ConfigError(f"{name} has no .safetensors weights")
    return sorted(files), list(index)


@contextmanager
def _asking_hub(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client raises its own errors and its transport's.
        problem = f"{name} is not a folder, and the hub did not give it"
        raise ConfigError(f"{problem}: {_hub_problem(name, revision, error)}") from None


def _hub_problem(name: str, revision: str | None, error: Exception) -> str:
    from huggingface_hub import constants, errors

    cached = [one.name.removeprefix("models--") for one in Path(constants.HF_HUB_CACHE).glob("m*")]
    hint = suggest(
        name, [one.replace("--", "/") for one in cached if one.replace("--", "/") != name]
    )
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.HFValidationError):
        return f"a Hugging Face id looks like owner/name{hint}"
    if isinstance(error, errors.GatedRepoError):
        return (
            "it is gated; accept its licence on its page, and set HF_TOKEN or run `hf auth login`"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no branch, tag or commit {revision}"
    if status in (401, 403, 404):
        advice = hint or "; check the spelling, or for a private one run `hf auth login`"
        return f"it has no model of that name{advice}"
    if constants.HF_HUB_OFFLINE:
        return f"HF_HUB_OFFLINE is set, and the cache lacks it{hint}"
    if isinstance(error, OSError) and error.strerror:
        return f"downloading it failed: {error.strerror}"
    reason = f"answered with status {status}" if status else "cannot be reached"
    return f"it {reason}{hint or '; check the name and the network, or give a local folder'}"
