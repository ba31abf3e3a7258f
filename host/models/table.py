"""Per-layer embedding tables. They can be larger than the rest of their model."""

import math
from functools import cached_property, partial

import torch
from torch import Tensor

from host.models.model import Builder, Part, Stored, Weight
from host.ops.memory import lazy_zeros

FP8 = torch.float8_e4m3fn


class Table:
    """Rows by id, and nothing else: it holds no state of any request.

    A checkpoint stores it whole or in shards of rows. In FP8, it has one scale, or one a row.
    """

    def __init__(self, build: Builder, name: str, rows: int, width: int) -> None:
        whole, scale = f"{name}.weight", f"{name}.weight_scale"
        pieces = _shards(build, name, rows) or {whole: slice(0, rows)}
        first = build.stored.get(next(iter(pieces)))
        dtype = FP8 if first and first.dtype == FP8 else build.dtype

        self._shape, self._dtype = (rows, width), dtype
        for piece, at in pieces.items():
            fused = Part(whole, self._shape, (at,)) if piece != whole else None
            load = partial(self._load, at)
            build.weights[piece] = Weight((at.stop - at.start, width), dtype, load, fused=fused)
        self._scales = None
        if dtype == FP8:
            shape = build.stored.get(scale, Stored((1,), None)).shape
            shape = shape if math.prod(shape) == 1 or shape == (rows, 1) else (rows,)
            self._scales = build.tensor(scale, *shape).view(-1, 1).expand(rows, 1)

    @cached_property
    def _values(self) -> Tensor:
        """Not mapped before it is loaded, so that a table too large is refused with its size."""
        return lazy_zeros(self._shape, self._dtype)

    def _load(self, at: slice, values: Tensor) -> None:
        self._values[at] = values

    def rows(self, ids: Tensor) -> Tensor:
        """float32 [ids, width]."""
        rows = self._values.index_select(0, ids).float()
        return rows if self._scales is None else rows * self._scales.index_select(0, ids)


def _shards(build: Builder, name: str, rows: int) -> dict[str, slice]:
    """The rows of each shard, in numeric order. One that is missing takes all that are left."""
    shards: dict[str, slice] = {}
    start = 0
    if any(stored.startswith(f"{name}.shard_") for stored in build.stored):
        while start < rows:
            shard = f"{name}.shard_{len(shards)}.weight"
            shape = build.stored[shard].shape if shard in build.stored else ()
            shards[shard] = slice(start, start := min(start + (shape or [rows])[0], rows))
    return shards
