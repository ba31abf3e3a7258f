"""Reads a model's folder as the host does. Since API 1.1."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec import Struct

from hookspecs.errors import ConfigError, RequestError
from hookspecs.validation import convert


class MissingWeights(ConfigError):
    """A folder lacks its weight files, as it does before they have been downloaded."""


class Module(Struct, frozen=True):
    """One step of a sentence-transformers model."""

    type: str
    path: str
    """Its subfolder, which may be empty."""


def _parse(path: Path) -> object:
    try:
        return json.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"cannot read {path}: it is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"cannot read {path}: it is not valid JSON ({error})") from None


def read_json(path: Path) -> dict[str, Any]:
    """With Python's own parser, since transformers saves `Infinity` and `NaN`."""
    if not isinstance(value := _parse(path), dict):
        raise ConfigError(f"cannot read {path}: it is not a JSON object")
    return value


def read_modules(folder: Path) -> list[Module]:
    """The steps that sentence-transformers' modules.json lists, or none without that file."""
    if not (path := folder / "modules.json").exists():
        return []
    try:
        modules = convert(_parse(path), list[Module])
    except RequestError as error:
        raise ConfigError(f"{path}: {error}") from None
    _require_inside(path, (module.path for module in modules))
    return modules


def _require_inside(path: Path, names: Iterable[str]) -> None:
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ConfigError(f"{path} names {name}, which is outside the model's folder")


def read_index(folder: Path) -> dict[str, str]:
    """Each tensor's file, or nothing if there is no index."""
    if not (path := folder / "model.safetensors.index.json").exists():
        return {}
    places = read_json(path).get("weight_map")
    if not (
        places and isinstance(places, dict) and all(isinstance(n, str) for n in places.values())
    ):
        raise ConfigError(f"{path} needs a weight_map from tensors to files")
    _require_inside(path, set(places.values()))
    return places


def weight_files(folder: Path) -> dict[Path, set[str] | None]:
    """Each file, with the tensors to take from it, or None for all of them.

    An index decides, unless all of its shards are gone and a single file has replaced them.
    """
    if not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder")
    shards: dict[Path, set[str]] = {}
    for key, name in read_index(folder).items():
        shards.setdefault(folder / name, set()).add(key)
    if shards and all(file.is_file() for file in shards):
        return {file: shards[file] for file in sorted(shards)}
    if (single := folder / "model.safetensors").exists() and not any(
        file.is_file() for file in shards
    ):
        files = [single]
    else:
        files = sorted(shards or folder.glob("*.safetensors"))
    if missing := [file.name for file in files if not file.is_file()]:
        raise MissingWeights(f"{folder} lacks the shard {missing[0]}")
    if not files:
        others = [file.name for kind in ("*.bin", "*.pt", "*.gguf") for file in folder.glob(kind)]
        advice = f"; convert {min(others)} with transformers' save_pretrained" if others else ""
        raise MissingWeights(f"{folder} has no .safetensors weights{advice}")
    return dict.fromkeys(files)
