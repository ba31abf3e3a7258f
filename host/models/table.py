"""Per-layer embedding tables. They can be larger than the rest of their model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hookspecs.checkpoints import StoredTensor
from hookspecs.models import Fused
from host.models.weight import Rows, RowsWanted, Weight
from host.ops.memory import lazy_zeros

if TYPE_CHECKING:
    from host.models.builder import ModelBuilder

FP8 = torch.float8_e4m3fn


class HeldRows:
    """Implements `Rows` on the worker's own device."""

    def __init__(self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> None:
        self._shape, self._dtype, self._device = shape, dtype, device

    @cached_property
    def _values(self) -> Tensor:
        """Not mapped before it is loaded, so that a table too large is refused with its size."""
        return lazy_zeros(self._shape, self._dtype, self._device)

    def load(self, at: slice, values: Tensor) -> None:
        self._values[at].copy_(values.view(-1, self._shape[1]))

    def prefetch(self, ids: Tensor) -> None:
        self._ids = ids.to(self._device)

    def take(self) -> Tensor:
        return self._values.index_select(0, self._ids)


class PackedRows:
    """Implements `Rows` on quantized matrices, one for each shard."""

    def __init__(self, build: ModelBuilder, shards: Mapping[str, slice], width: int) -> None:
        self._width = width
        self._starts = torch.tensor([at.start for at in shards.values()], dtype=torch.int32)
        self._shards = [build.layer(width, [at.stop - at.start]) for at in shards.values()]
        for (name, at), layer in zip(shards.items(), self._shards, strict=True):
            shape = at.stop - at.start, width
            build.matrix(name, Weight(shape, build.dtype, partial(layer.load, 0)))

    def prefetch(self, ids: Tensor) -> None:
        self._ids = ids.int()

    def take(self) -> Tensor:
        ids, out = self._ids, torch.empty(len(self._ids), self._width)
        shards = torch.bucketize(ids, self._starts, right=True) - 1
        for shard in shards.unique().tolist():
            own = shards == shard
            out[own] = self._shards[shard].rows(ids[own] - self._starts[shard])
        return out


class EmbeddingTable:
    """Implements `hookspecs.models.Table`. It holds no state of any request.

    A checkpoint stores it whole or in shards of rows. In FP8, it has one scale, or one a row.
    """

    def __init__(
        self, build: ModelBuilder, name: str, rows: int, width: int, rows_per_token: int = 1
    ) -> None:
        whole, scale = f"{name}.weight", f"{name}.weight_scale"
        pieces = _shards(build, name, rows) or {whole: slice(0, rows)}
        first = build.stored.get(next(iter(pieces)))
        self._dtype = dtype = FP8 if first and first.dtype == FP8 else build.dtype

        held: Rows
        if build.packs and first and first.packed_bytes:
            held, self._dtype = PackedRows(build, pieces, width), torch.float32
        else:
            held = plain = HeldRows((rows, width), dtype, build.ops.device)
            for piece, at in pieces.items():
                fused = Fused(whole, (rows, width), (at,)) if piece != whole else None
                load = partial(plain.load, at)
                build.weights[piece] = Weight((at.stop - at.start, width), dtype, load, fused=fused)
        self._scale: Tensor | None = None
        self._scales: Rows | None = None
        if dtype == FP8:
            shape = build.stored.get(scale, StoredTensor((1,), None)).shape
            if math.prod(shape) == 1:
                self._scale = build.tensor(scale, *shape)
            else:
                scales = HeldRows((rows, 1), torch.float32, build.ops.device)
                shape = shape if shape == (rows, 1) else (rows,)
                build.weights[scale] = Weight(
                    shape, torch.float32, partial(scales.load, slice(rows))
                )
                wanted = RowsWanted(scale, [scale], rows, 1, rows_per_token)
                self._scales = build.provide(build, wanted) or scales
        wanted = RowsWanted(whole, list(pieces), rows, width, rows_per_token)
        self._values = build.provide(build, wanted) or held

    def prefetch(self, ids: Tensor) -> None:
        """As early in a forward pass as the ids are known."""
        self._values.prefetch(ids)
        if self._scales:
            self._scales.prefetch(ids)

    def rows(self) -> Tensor:
        """float32 [ids, width]."""
        rows = self._values.take().to(self._dtype).to(torch.float32, copy=True)
        scale = self._scales.take().float() if self._scales else self._scale
        return rows if scale is None else rows.mul_(scale)


def _shards(build: ModelBuilder, name: str, rows: int) -> dict[str, slice]:
    """The rows of each shard, in numeric order. One that is missing takes all that are left."""
    shards: dict[str, slice] = {}
    start = 0
    if any(stored.startswith(f"{name}.shard_") for stored in build.stored):
        while start < rows:
            shard = f"{name}.shard_{len(shards)}.weight"
            shape = build.stored[shard].shape if shard in build.stored else ()
            shards[shard] = slice(start, start := min(start + (shape or [rows])[0], rows))
    return shards
