"""Loading new weights into a live model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import torch


class WeightUpdate(Protocol):
    """New values for some of the weights. They wait in a temporary file, and change nothing yet.

    Tensors are whole, and named as in the checkpoint; each rank keeps its own slice. A wrong name,
    shape or dtype raises `RequestError`. One thread at a time may use an update.
    """

    def check(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> None:
        """Raise if `add` would refuse such a tensor."""

    def add(self, name: str, tensor: torch.Tensor) -> None: ...

    def add_folder(self, folder: Path) -> None:
        """Add a whole safetensors checkpoint."""

    def apply(self) -> None:
        """Load the weights when the current hook or exposed function ends.

        They change on every rank or on none: the call must succeed, and apply the same names, on
        all of them. Unfinished requests are then aborted, and cached prefixes are forgotten.
        While a pause keeps requests, the call is refused instead.
        """


class Model(Protocol):
    @property
    def weight_shapes(self) -> Mapping[str, tuple[int, ...]]:
        """Each weight's whole shape, by its name in the checkpoint."""

    def new_update(self) -> WeightUpdate: ...

    def load_weights(
        self, weights: Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]
    ) -> set[str]:
        """Add these to a new update, and apply it. Returns their names."""
