"""What the launcher tells the workers: where each tensor is, and what to undo in it."""

import math
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

INDEX = "gguf_index.json"


class Span(Struct, frozen=True):
    """A tensor's bytes in a file. Its shape lists the outermost dimension first."""

    file: str
    offset: int
    size: int
    type: str
    shape: tuple[int, ...]

    def rows(self, start: int, count: int) -> "Span":
        each = self.size // self.shape[0]
        shape = count, *self.shape[1:]
        return Span(self.file, self.offset + start * each, count * each, self.type, shape)

    def unstack(self) -> list["Span"]:
        rows = (self.rows(index, 1) for index in range(self.shape[0]))
        return [msgspec.structs.replace(row, shape=self.shape[1:]) for row in rows]

    @property
    def weights(self) -> int:
        return math.prod(self.shape)


class Transpose(Struct, frozen=True):
    """From `start` on, an axis is stored as [-1, a, b, run], and belongs as [-1, b, a, run]."""

    a: int
    b: int
    run: int = 1
    start: int = 0


class Entry(Struct, frozen=True, omit_defaults=True):
    """A tensor of the Hugging Face checkpoint."""

    shape: tuple[int, ...]
    spans: tuple[Span, ...] = ()
    """Their rows, end to end."""
    rows: Transpose | None = None
    columns: Transpose | None = None
    stored_as: Literal["plus_one", "negated_exp"] | None = None
    integers: tuple[int, ...] = ()
    """Its values, if the file has them in its metadata."""


def write_index(folder: Path, index: dict[str, Entry]) -> None:
    (folder / INDEX).write_bytes(msgspec.json.encode(index))


def read_index(folder: Path) -> dict[str, Entry]:
    return msgspec.json.decode((folder / INDEX).read_bytes(), type=dict[str, Entry])
