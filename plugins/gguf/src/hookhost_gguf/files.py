"""Finds the files that a model's name stands for, and joins their headers."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hookhost_gguf.header import Header
from hookhost_gguf.names import choose, is_safetensors_model, parts_of
from hookspecs import ConfigError

_REPO = re.compile(r"\w[\w.-]*/[\w.-]+")


def find_files(
    name: str, check: Callable[[list[Header]], object], revision: str | None = None
) -> list[Path] | None:
    """None for another kind of model. `check` sees a remote model's headers before its download."""
    tag = None
    if ":" in name and not Path(name).expanduser().exists():
        name, _, tag = name.rpartition(":")
    path = Path(name).expanduser().absolute()
    claimed = tag is not None or path.name.lower().endswith("gguf")
    if revision and path.exists():
        raise ConfigError(f"--revision is for a model from the hub, and {name} is on this disk")
    if path.is_dir():
        found = [*path.glob("*"), *path.glob("*/*")]
        files = {str(file.relative_to(path)) for file in found if file.is_file()}
        has_gguf = any(file.lower().endswith(".gguf") for file in files)
        if not tag and (is_safetensors_model(files) or not has_gguf):
            return None
        return [path / part for part in choose(name, files, tag)]
    if not (claimed or _begins_as_gguf(path)):
        return None
    if path.exists():
        parts = [path.with_name(part) for part in parts_of(path.name)]
        if missing := [part for part in parts if not part.exists()]:
            raise ConfigError(f"{missing[0]} is missing, and it is a part of this split model")
        return parts
    if not _REPO.fullmatch(name) or (path.suffix.lower() == ".gguf" and path.parent.is_dir()):
        raise ConfigError(f"{name} does not exist")
    from hookhost_gguf import hub  # The hub's client is slow to import.

    return hub.fetch(name, tag, check, revision)


def _begins_as_gguf(path: Path) -> bool:
    """Ollama and the hub's cache name their files by a hash."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False


def join(parts: list[Header]) -> Header:
    """The first part has the metadata."""
    first = parts[0]
    for number, part in enumerate(parts):
        place = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
        if place != (number, len(parts)):
            raise ConfigError(
                f"{part.file} has split.no {place[0]} and split.count {place[1]}, which its name "
                "does not match; the parts of a split model must end in -00001-of-0000N.gguf and on"
            )
    tensors = {name: span for part in parts for name, span in part.tensors.items()}
    if len(tensors) != (count := first.metadata.get("split.tensors.count", len(tensors))):
        raise ConfigError(
            f"the parts of {first.file} hold {len(tensors)} tensors, not {count}; "
            "download them all again"
        )
    return Header(first.file, first.metadata, tensors)
