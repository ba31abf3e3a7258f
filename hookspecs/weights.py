"""Reading a live model's weights, and loading new ones."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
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

    def get_parameter(self, name: str) -> torch.Tensor:
        """A copy of a weight's live values, whole and on the CPU. Since API 1.1.

        Call it in a hook or an exposed function. Every rank must ask for the same names in the same
        order, and gets the same tensors. An update shows only after the call that applied it.

        A matrix has the server's dtype, and a quantized one is dequantized to float32. Norms,
        biases and other small weights are float32. A norm that is stored less one is rounded as
        its sum with one is. `RequestError` says why a name cannot be read.
        """

    def named_parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        """`get_parameter` of each in turn, except the tables that a plugin holds. Since API 1.1."""

    def new_update(self) -> WeightUpdate: ...

    def load_weights(
        self, weights: Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]
    ) -> set[str]:
        """Add these to a new update, and apply it. Returns their names."""

    @property
    def variant_names(self) -> Sequence[str]:
        """Of its variants. A change shows only after the call that made it. Since API 1.1."""

    def add_variant(
        self, name: str, matrices: Mapping[str, tuple[torch.Tensor, torch.Tensor]]
    ) -> None:
        """Let a request select a low-rank change of the model by `name`. Since API 1.1.

        For each linear layer's weight, by its name in the checkpoint, `matrices` has A of shape
        [rank, inputs] and B of shape [outputs, rank]. The layer then adds B @ A @ x to its result.
        They are whole, and are rounded to float16 unless the server's dtype is float32. A wrong
        name, shape or value raises `RequestError`, as do embedding tables and routed experts.

        It takes effect when the current hook or exposed function ends, on every rank or on none:
        all must add the same values. It replaces a variant of that name for new requests only.
        """

    def remove_variant(self, name: str) -> None:
        """Refuse new requests for it, once the call has ended. Others finish. Since API 1.1."""
