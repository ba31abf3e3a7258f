"""What a back end implements: the operations of models, and those that only the host uses."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from hookspecs.ops import Experts, Gate, Linear, Ops
from host.ops.device import CPU


class Sampling(NamedTuple):
    """How to pick a token from one row of logits. The filters apply in this order."""

    temperature: float
    min_p: float
    top_k: int
    top_p: float
    draw: float
    """In [0, 1): picks among the tokens that are left, in order of id."""


class LoadableLinear(Linear, Protocol):
    """Its values may come from any device."""

    def load(self, part: int, weight: Any) -> None:
        """A tensor, or in a layer without a dtype also a `QuantizedMatrix`."""

    def load_bias(self, part: int, bias: Tensor) -> None: ...


class LoadableExperts(Experts, Protocol):
    @property
    def gate_up(self) -> Sequence[LoadableLinear]: ...

    @property
    def down(self) -> Sequence[LoadableLinear]: ...


class HostOps(Ops, Protocol):
    name: str
    device: torch.device = CPU
    captures: bool = False
    """Whether decode steps should go through `capture`."""
    captures_each_size_to: int = 0
    """If padding would cost time: the largest batch to capture, and then no batch is padded."""
    overlaps: bool = False
    """Whether calls are asynchronous, so that overlapping steps pays."""
    quantizes: bool = False
    """Whether matrices may be of the type int8, which still loads and gives floats, or of None.

    With None, each part stays as it is first loaded: in its own type, or quantized.
    """

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A quicker way to call `step`, which may be run a few times to find it.

        `step` reads fixed buffers, and its Python does not depend on their values. A result is
        valid until the next call of any captured step.
        """
        return step

    def progress(self) -> int:
        """A number that changes as operations finish, if a step can be long. For any thread."""
        return 0

    def unrounded(self) -> AbstractContextManager[None]:
        return nullcontext()

    def linear(
        self, inputs: int, parts: Sequence[int], dtype: Any, *, gate: Gate | None = None
    ) -> LoadableLinear: ...

    def experts(
        self, count: int, width: int, inner: int, dtype: Any, gate: Gate
    ) -> LoadableExperts: ...

    def log_softmax(self, logits: Tensor) -> Tensor: ...

    def sample(self, logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
        """Pick an int32 token from each row. Tokens that tie at a filter's edge all pass it."""
