"""Embedding tables that are kept outside the workers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class TableSpec:
    """A per-layer embedding table, or an FP8 table's scales if it has one for each row."""

    name: str
    rows: int
    width: int
    dtype: torch.dtype
    """As it is stored. The host does any conversion and scaling."""
    tensors: Sequence[tuple[Path, str]]
    """The safetensors files and keys whose rows, end to end, are the table."""
    max_rows_per_step: int


class EmbeddingProvider(Protocol):
    """Each forward pass calls both methods once, on every rank. An exception stops the engine.

    Their tensors are in the host's memory, wherever the model runs.
    """

    def prefetch(self, row_ids: torch.Tensor) -> None:
        """The pass has begun, and will need these rows. There may be none, or repeats."""

    def gather_into(self, out: torch.Tensor) -> None:
        """The layer needs them now: wait, and fill `out`, which always starts at one address."""
