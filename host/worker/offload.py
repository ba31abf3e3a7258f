"""Asks plugins for the rows of embedding tables, which the worker then neither holds nor reads."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from hookspecs import ConfigError, EmbeddingProvider, TableSpec
from host.models.builder import ModelBuilder
from host.models.weight import RowsWanted
from host.ops.device import CPU, fill
from host.ops.memory import lazy_zeros
from host.worker.checkpoint import Reader

Ask = Callable[[TableSpec], EmbeddingProvider | None]


class ProvidedRows:
    """Implements `RemoteRows`. A provider fills the host's memory, and a GPU gets a copy.

    The host does the waiting, so a provider that stalls never holds up the GPU.
    """

    def __init__(self, provider: EmbeddingProvider, table: TableSpec, device: torch.device) -> None:
        self._provider = provider
        shape = table.max_rows_per_step, table.width
        self._buffer = lazy_zeros(shape, table.dtype)
        self._rows = self._buffer if device == CPU else lazy_zeros(shape, table.dtype, device)
        self._awaited: int | None = None

    def prefetch(self, ids: Tensor) -> None:
        self._provider.prefetch(ids)
        self._awaited = len(ids)

    def receive(self) -> None:
        if self._awaited is not None:
            out, self._awaited = self._buffer[: self._awaited], None
            self._provider.gather_into(out)
            if self._rows is not self._buffer:
                fill(self._rows, out)

    def take(self, ids: Tensor) -> Tensor:
        self.receive()
        return self._rows[: len(ids)]


def provide(
    ask: Ask, checkpoint: Reader, build: ModelBuilder, wanted: RowsWanted
) -> ProvidedRows | None:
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
        max_rows_per_step=build.max_tokens * wanted.rows_per_token,
    )
    if (provider := ask(table)) is None:
        return None
    if len(dtypes) > 1:
        raise ConfigError(f"the shards of {wanted.name} differ in their type")
    for name in wanted.weights:
        build.weights[name] = replace(build.weights[name], provided=True)
    return ProvidedRows(provider, table, build.ops.device)
