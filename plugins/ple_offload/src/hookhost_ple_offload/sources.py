"""Where a table's bytes lie in safetensors files."""

import os
import re
import struct
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct

from hookspecs import ConfigError
from hookspecs.model_files import weight_files

TABLE = re.compile(r".*\.(?:ngram_embedding|embed_tokens_per_layer)(?:\.shard_(\d+))?\.weight")
LARGEST_HEADER = 100 << 20


class Entry(Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class Piece(Struct, frozen=True):
    path: str
    offset: int
    rows: int
    stamp: tuple[int, ...]


class Source(Struct, frozen=True):
    name: str
    dtype: str
    row_bytes: int
    pieces: tuple[Piece, ...]

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    @property
    def form(self) -> object:
        return self.dtype, self.row_bytes, self.rows

    @property
    def identity(self) -> object:
        """Equal for the same bytes of the same unchanged files, by whatever path."""
        return [(piece.stamp, piece.offset, piece.rows) for piece in self.pieces]


def stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _header(path: Path) -> tuple[int, dict[str, Entry]]:
    """Where the tensors begin, and where each lies from there."""
    try:
        with path.open("rb") as file:
            [length] = struct.unpack("<Q", file.read(8))
            text = file.read(min(length, LARGEST_HEADER))
        entries = msgspec.json.decode(text, type=dict[str, object])
        entries.pop("__metadata__", None)
        return 8 + length, msgspec.convert(entries, dict[str, Entry])
    except (OSError, struct.error, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None


def locate(tensors: Iterable[tuple[Path, str]]) -> Source:
    pieces, forms, headers = [], set(), {}
    for path, key in tensors:
        if path not in headers:
            headers[path] = _header(path)
        start, entries = headers[path]
        entry = entries[key]
        begin, end = entry.data_offsets
        forms.add((_table_name(key), entry.dtype, (end - begin) // entry.shape[0]))
        pieces.append(Piece(str(path), start + begin, entry.shape[0], stamp(path.stat())))
    if len(forms) > 1:
        raise ConfigError(f"the shards of {min(forms)[0]} differ in their type or width")
    return Source(*forms.pop(), tuple(pieces))


def _table_name(key: str) -> str:
    return re.sub(r"\.shard_\d+", "", key)


def find_tables(folder: Path) -> list[Source]:
    """A checkpoint's tables, and the scales of those that have one for each row."""
    places = {
        key: (path, entry)
        for path, listed in weight_files(folder).items()
        for key, entry in _header(path)[1].items()
        if listed is None or key in listed
    }
    shards: dict[str, dict[int, str]] = defaultdict(dict)
    for key in places:
        if found := TABLE.fullmatch(key):
            shards[_table_name(key)][int(found[1] or 0)] = key
    if not shards:
        raise ConfigError(f"{folder} has no per-layer embedding table")

    sources = []
    for name, keys in shards.items():
        if missing := set(range(len(keys))) - keys.keys():
            raise ConfigError(f"{folder} lacks shard {min(missing)} of {name}")
        sources.append(table := locate((places[keys[n]][0], keys[n]) for n in sorted(keys)))
        if (scale := f"{name}_scale") in places:
            if places[scale][1].shape[:1] == (table.rows,):
                sources.append(locate([(places[scale][0], scale)]))
        elif table.dtype.startswith("F8"):
            raise ConfigError(f"{folder} lacks {scale}")
    return sources
