"""Per-layer embedding tables. They can be larger than the rest of their model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hookspecs.checkpoints import StoredTensor
from hookspecs.models import Fused, Lookup
from host.models.weight import RemoteRows, Rows, RowsWanted, Weight
from host.ops.device import fill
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

    def weight(self, at: slice, shape: tuple[int, ...], fused: Fused | None = None) -> Weight:
        """The place for some of the rows."""

        def rows() -> Tensor:
            return self._values[at].view(shape)

        return Weight(shape, self._dtype, lambda new: rows().copy_(new), fused=fused, read=rows)

    def take(self, ids: Tensor) -> Tensor:
        return self._values.index_select(0, ids)


class PackedRows:
    """Implements `Rows` on a quantized matrix, whose parts are the shards."""

    def __init__(self, build: ModelBuilder, shards: Mapping[str, slice], width: int) -> None:
        sizes = [at.stop - at.start for at in shards.values()]
        self._layer = layer = build.layer(width, sizes)
        for part, (name, at) in enumerate(shards.items()):
            build.matrix(name, build.part_of(layer, part, (sizes[part], width), (), at.start))

    def take(self, ids: Tensor) -> Tensor:
        return self._layer.rows(ids.int())


class EmbeddingTable:
    """Implements `hookspecs.models.Table`. It holds no state of any request.

    A checkpoint stores it whole or in shards of rows. In FP8, it has one scale, or one a row.
    """

    def __init__(
        self, build: ModelBuilder, name: str, rows: int, width: int, lookup: Lookup | None
    ) -> None:
        self.name, self._lookup = name, lookup
        self.context = lookup.context if lookup else 0
        self._each = each = lookup.rows_per_token if lookup else 1
        self._ids = torch.zeros(build.max_tokens * each, dtype=torch.int64, device=build.ops.device)
        self._remote: list[RemoteRows] = []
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
                build.weights[piece] = plain.weight(at, (at.stop - at.start, width), fused)
        self._scale: Tensor | None = None
        self._scales: Rows | None = None
        if dtype == FP8:
            shape = build.stored.get(scale, StoredTensor((1,), None)).shape
            if math.prod(shape) == 1:
                self._scale = build.tensor(scale, *shape)
            else:
                scales = HeldRows((rows, 1), torch.float32, build.ops.device)
                shape = shape if shape == (rows, 1) else (rows,)
                build.weights[scale] = scales.weight(slice(rows), shape)
                self._scales = self._offer(build, RowsWanted(scale, [scale], rows, 1, each), scales)
        self._values = self._offer(build, RowsWanted(whole, list(pieces), rows, width, each), held)

    @property
    def needs_host(self) -> bool:
        """Whether each pass must begin with `prefetch`."""
        return bool(self._lookup or self._remote)

    def prefetch(self, grams: Tensor) -> None:
        """`grams` is what a `Lookup` takes, or wider."""
        ids = grams[:, 0].contiguous()
        if self._lookup:
            ids = self._lookup.row_ids(grams[:, : 1 + self.context]).flatten()
            fill(self._ids, ids)
        for remote in self._remote:
            remote.prefetch(ids)

    def receive(self) -> None:
        """A replay runs no Python, so its rows must be in place before it."""
        for remote in self._remote:
            remote.receive()

    def rows(self, token_ids: Tensor) -> Tensor:
        ids = self._ids[: len(token_ids) * self._each] if self._lookup else token_ids
        rows = self._values.take(ids).to(self._dtype).to(torch.float32, copy=True)
        scale = self._scales.take(ids).float() if self._scales else self._scale
        return rows if scale is None else rows.mul_(scale)

    def _offer(self, build: ModelBuilder, wanted: RowsWanted, held: Rows) -> Rows:
        if remote := build.provide(build, wanted):
            self._remote.append(remote)
        return remote or held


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
