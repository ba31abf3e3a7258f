"""Finds a model's files, on disk or on the Hugging Face hub."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from hookspecs import ConfigError
from hookspecs.validation import describe

SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, Any])
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise ConfigError(f"cannot read {path}: {describe(error)}") from None


def quant_method(config: Mapping[str, Any]) -> str | None:
    """How a config.json says that its weights are quantized, if it does."""
    for section in config, config.get("text_config"):
        if isinstance(section, Mapping) and (found := section.get("quantization_config")):
            method = found.get("quant_method") if isinstance(found, Mapping) else None
            return str(method or "quantization_config")
    return None


def weight_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder")
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists():
        files = [folder / "model.safetensors"]
    elif index.exists():
        files = sorted({folder / name for name in read_json(index).get("weight_map", {}).values()})
    else:
        files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise ConfigError(f"{folder} has no .safetensors weights")
    if missing := [file.name for file in files if not file.is_file()]:
        raise ConfigError(f"{folder} lacks the shard {missing[0]}")
    return files


def has_tokenizer(folder: Path) -> bool:
    return any((folder / n).is_file() for n in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def _complete(folder: Path, weights: bool, dummy: bool) -> Path:
    if not (folder / "config.json").is_file():
        raise ConfigError(f"{folder} has no config.json, so it is not a model's folder")
    if weights:
        weight_files(folder)
    if not (dummy or has_tokenizer(folder)):
        raise ConfigError(f"{folder} has no tokenizer.json")
    return folder


def find_model(name: str, weights: bool = True, dummy: bool = False) -> Path:
    """The folder of a model. One that is in the hub's cache needs no network."""
    weights = weights and not dummy
    path = Path(name).expanduser()
    if path.is_dir():
        return _complete(path.absolute(), weights, dummy)
    if path.exists():
        raise ConfigError(f"{name} is a file; give the model's folder")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise ConfigError(f"the model folder {name} does not exist")

    from huggingface_hub import snapshot_download

    wanted = [*SMALL_FILES, "model*.safetensors"] if weights else SMALL_FILES

    def snapshot(local_files_only: bool) -> Path:
        folder = snapshot_download(
            name, allow_patterns=wanted, ignore_patterns="*/*", local_files_only=local_files_only
        )
        return Path(folder)

    with suppress(OSError, ValueError, ConfigError):
        return _complete(snapshot(local_files_only=True), weights, dummy)
    try:
        folder = snapshot(local_files_only=False)
    except Exception as error:  # The hub's client raises its own errors and its transport's.
        reason = describe(error)[:300]
        raise ConfigError(
            f"{name} is not a folder, and the hub did not give it: {reason}"
        ) from None
    return _complete(folder, weights, dummy)
