"""Asks plugins for the rows of embedding tables, which the worker then neither holds nor reads."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from hookspecs import ConfigError, EmbeddingProvider, TableSpec
from host.models.builder import ModelBuilder
from host.models.weight import Rows, RowsWanted
from host.ops.device import CPU, synchronize
from host.worker.checkpoint import Reader

Ask = Callable[[TableSpec], EmbeddingProvider | None]


class ProvidedRows:
    """A provider sees only the host's memory. For a GPU it is pinned, and copied from there."""

    def __init__(self, provider: EmbeddingProvider, table: TableSpec, device: torch.device) -> None:
        self._provider = provider
        self._device = device
        self._buffer = torch.empty(
            table.max_rows_per_step, table.width, dtype=table.dtype, pin_memory=device != CPU
        )
        self._count = 0

    def prefetch(self, ids: Tensor) -> None:
        self._count = len(ids)
        synchronize(self._device)  # The last pass's copy may still be reading the buffer.
        self._provider.prefetch(ids.cpu())

    def take(self) -> Tensor:
        self._provider.gather_into(out := self._buffer[: self._count])
        return out.to(self._device, non_blocking=True)


def provide(
    ask: Ask, checkpoint: Reader, max_tokens: int, build: ModelBuilder, wanted: RowsWanted
) -> Rows | None:
    """A provider's rows. The checkpoint's tensors are checked first, as if to be loaded."""
    stored = {checkpoint.find(name, build.weights[name]).name: None for name in wanted.weights}
    dtypes = {checkpoint.stored[name].dtype for name in stored}
    dtype = checkpoint.dtype(next(iter(stored)), build.weights[wanted.weights[0]].stored_types)
    places = [place for name in stored if (place := checkpoint.place(name))]
    table = TableSpec(
        name=wanted.name,
        rows=wanted.rows,
        width=wanted.width,
        dtype=dtype,
        tensors=places if len(places) == len(stored) else [],
        max_rows_per_step=max_tokens * wanted.rows_per_token,
    )
    if (provider := ask(table)) is None:
        return None
    if len(dtypes) > 1:
        raise ConfigError(f"the shards of {wanted.name} differ in their type")
    for name in wanted.weights:
        build.weights[name] = replace(build.weights[name], provided=True)
    return ProvidedRows(provider, table, build.ops.device)
