"""What a back end implements: the operations of models, and those that only the host uses."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hookspecs.ops import Experts, Gate, Gating, Linear, Norm, Ops
from host.ops.device import CPU
from host.ops.low_rank import FactorTable


class Sampling(NamedTuple):
    """How to pick a token from one row of logits. The filters apply in this order."""

    temperature: float
    min_p: float
    top_k: int
    top_p: float
    draw: float
    """In [0, 1): picks among the tokens that are left, in order of id."""


def _least_kept(logits: NDArray[np.float32], how: Sampling) -> float:
    if not how.temperature or (not how.min_p and how.top_k <= 0 and how.top_p == 1):
        return -math.inf
    best = np.sort(logits)[::-1]
    if 0 < how.top_k < len(best):
        best = best[best >= best[how.top_k - 1]]
    weights = np.exp((best - best[0]).astype(np.float64) / how.temperature)
    mass = weights[weights >= how.min_p].cumsum()
    last = np.searchsorted(mass, how.top_p * mass[-1]) if how.top_p < 1 else len(mass) - 1
    return float(best[last])


def gate_parts(gate: Gate | Gating) -> tuple[Gate | None, Gating | None]:
    """What the experts' first matmul applies, or else what comes after it."""
    return (gate, None) if isinstance(gate, str) else (None, gate)


class Uncapturable(Exception):
    """Why a step cannot be captured."""


class LoadableLinear(Linear, Protocol):
    """Its values may come from any device. `rows` indexes its parts end to end, even if gated."""

    def load(self, part: int, weight: Any) -> None:
        """A tensor, or in a layer without a dtype also a `QuantizedMatrix`."""

    def load_bias(self, part: int, bias: Tensor) -> None: ...

    def bias(self, part: int) -> Tensor:
        """What `load_bias` has loaded."""

    def __call__(self, x: Tensor, norm: Norm | None = None, extra: Tensor | None = None) -> Tensor:
        """`extra` has a column for each output of each part, and is added before the gate."""

    def add_to(self, residual: Tensor, x: Tensor, extra: Tensor | None = None) -> None: ...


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
    graphs: bool = False
    """Whether `capture` takes any step: with prompts, recurrent state, tables and other ranks."""
    overlaps: bool = False
    """Whether calls are asynchronous, so that overlapping steps pays."""
    quantizes: bool = False
    """Whether matrices may be of the type int8, which still loads and gives floats."""
    int16_pays: bool = False
    """Whether they may likewise be int16, and then multiply faster than floats do."""
    int16_attention: bool = False
    """Whether attention multiplies in int16, unless the cache is float32. Set it if that pays."""
    packs: bool = False
    """Whether their type may be None. Each part then stays as it is first loaded."""
    int8_kv: bool = False
    """Whether `kv_block` gives int8 for a 16-bit type. Set it only if the back end `quantizes`."""
    dtype: torch.dtype = torch.bfloat16
    """The model's. A GPU rounds the inputs of quantized matrices to it."""
    factor_panel: int = 1
    """How many rows of a low-rank factor it wants side by side."""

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
        self, count: int, width: int, inner: int, dtype: Any, gate: Gate | Gating
    ) -> LoadableExperts: ...

    def low_rank(self, x: Tensor, norm: Norm | None, table: FactorTable, slots: Tensor) -> Tensor:
        """A layer's `extra`: each row times the factors in its slot, or zeros if it has none."""

    def log_softmax(self, logits: Tensor) -> Tensor: ...

    def top(self, logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each row's highest values, in order, and their int32 ids."""
        values, ids = logprobs.topk(count)
        return values, ids.int()

    def least_kept(self, logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
        """[rows]: a logit below which min-p, top-k or top-p rules a token out."""
        rows = zip(logits.numpy(), settings, strict=True)
        return torch.tensor([_least_kept(row, how) for row, how in rows])

    def sample(self, logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
        """Pick an int32 token from each row. Tokens that tie at a filter's edge all pass it."""
