"""The operations that models are written against. Activations are float32, one row to a token.

Between operations, a model may use torch to add and multiply element by element, which is exact.
Its sums, and its functions such as exp, round an element differently with its place in the batch.

Attention and gated layers may give their results in the weights' type, for a matmul to read.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from host.ops.device import CPU

BLOCK_TOKENS = 32
"""Positions in one block of the KV cache."""

Gate = Literal["silu", "gelu"]
Activation = Gate | Literal["sigmoid", "tanh"]
"""GELU is its approximation by tanh."""


@dataclass(frozen=True, slots=True)
class Norm:
    """RMS normalisation."""

    weight: Tensor
    eps: float
    streams: int = 1
    """`weight` is this many norms, side by side."""

    @property
    def width(self) -> int:
        return self.weight.numel() // self.streams


@dataclass(frozen=True, slots=True)
class AttentionLayer:
    """What one layer's attention needs beside its input."""

    index: int
    """Its place in a block of the cache."""
    heads: int
    head_dim: int
    rope: Tensor | None
    """[position, width]: the cosines, then the sines. A head's first `width` elements turn."""
    window: int | None = None
    """Positions that a token sees, itself included."""
    qk_norms: tuple[Norm, Norm] | None = None
    """Applied to each query and key head before RoPE. They share one epsilon."""
    v_norm: Norm | None = None
    """Applied to each value head, with that epsilon too."""
    scale: float | None = None
    """Of the scores. None is 1 / sqrt(head_dim)."""
    shared: bool = False
    """Its input is only queries: it reads the keys and values that another layer wrote."""


@dataclass(frozen=True, slots=True)
class IndexerLayer:
    """What picks positions for one layer of sparse attention."""

    index: int
    """Its place in a block of the cache, which is float32 [layers, BLOCK_TOKENS, head_dim]."""
    rope: Tensor
    qk_norms: tuple[Norm, Norm]
    group: int
    """Positions that are scored and picked together."""
    budget: int
    """Groups that a token picks."""


@dataclass(frozen=True, slots=True)
class Convolution:
    """A causal convolution of each channel by itself."""

    offset: int
    """Where its last (taps - 1) * dilation inputs lie in a recurrent block, a float32 vector."""
    weight: Tensor
    """[taps, channels], the oldest input's first."""
    dilation: int


@dataclass(frozen=True, slots=True)
class DeltaLayer:
    """What one layer's gated delta rule needs beside its input."""

    offset: int
    """Where its matrices lie in a recurrent block."""
    key_heads: int
    key_dim: int
    log_rate: Tensor
    step_bias: Tensor
    """A value head's matrix decays by exp(-exp(log_rate) * softplus(step + step_bias))."""
    norm: Norm
    activation: Activation
    """Each head's output is normalised, and multiplied by this of its gate."""


class Routes(NamedTuple):
    """[rows, top_k]: each token's experts as int32, the likeliest first, and their weights."""

    ids: Tensor
    weights: Tensor


@dataclass(frozen=True, slots=True)
class PagedBatch:
    """Which sequence each row belongs to, and where that sequence's state is."""

    cache: Tensor
    chunks: Tensor
    """int32 [sequences, 4]: first row, rows, first row's position, first entry in `block_ids`."""
    block_ids: Tensor
    """int32: the sequences' block tables, end to end."""


class Block(NamedTuple):
    """One block of a cache. A cache is a tensor of them, and begins as zeros."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Sampling(NamedTuple):
    """How to pick a token from one row of logits. The filters apply in this order."""

    temperature: float
    min_p: float
    top_k: int
    top_p: float
    draw: float
    """In [0, 1): picks among the tokens that are left, in order of id."""


class Linear(Protocol):
    """One or more weight matrices that read the same input, in the back end's own layout.

    The parts' outputs stand side by side. A gated layer has two, and gives gate(first) * second.
    """

    def load(self, part: int, weight: Tensor) -> None: ...

    def load_bias(self, part: int, bias: Tensor) -> None: ...

    def __call__(self, x: Tensor, norm: Norm | None = None) -> Tensor: ...

    def add_to(self, residual: Tensor, x: Tensor) -> None: ...

    def rows(self, ids: Tensor) -> Tensor:
        """Use the matrix as an embedding table. `ids` are int32."""


class Experts(Protocol):
    """Gated MLPs of one shape. Their layers are there to be loaded."""

    @property
    def gate_up(self) -> Sequence[Linear]: ...

    @property
    def down(self) -> Sequence[Linear]: ...

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        """For each row, the weighted sum of its experts' results."""


class Ops(Protocol):
    """A back end. Inputs marked as slices may be some neighbouring columns of a wider matrix."""

    name: str
    device: torch.device = CPU
    """Where it keeps weights, and expects every tensor. Only `load` takes any other."""
    captures: bool = False
    """Whether decode steps should go through `capture`."""
    captures_each_size_to: int = 0
    """Where padding would cost time: the largest batch to capture, and none is padded."""
    overlaps: bool = False
    """Whether calls only queue work, so that a step is worth launching before the last has run."""
    quantizes: bool = False
    """Whether matrices may be of the type int8. They still load and give floats."""

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A quicker way to call `step`, which may be run a few times to find it.

        `step` reads fixed buffers, and its Python does not depend on their values. A result is
        valid until the next call of any captured step.
        """
        return step

    def unrounded(self) -> AbstractContextManager[None]:
        """Within it, matmuls do not round their inputs, however slow that makes them."""
        return nullcontext()

    def linear(
        self, inputs: int, parts: Sequence[int], dtype: torch.dtype, *, gate: Gate | None = None
    ) -> Linear: ...

    def experts(
        self, count: int, width: int, inner: int, dtype: torch.dtype, gate: Gate
    ) -> Experts: ...

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> Routes:
        """The top of a slice's softmax. Of equal logits, the lowest expert wins."""

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        """A row may be several times as wide as the norm, which then applies to each part."""

    def add_normalized(
        self, residual: Tensor, x: Tensor, norm: Norm, scale: Tensor | None = None
    ) -> None:
        """Add `normalize(x, norm)`, and multiply the sum by the one value in `scale`."""

    def activate(
        self, x: Tensor, activation: Activation, scale: float = 1, times: Tensor | None = None
    ) -> Tensor:
        """activation(x * scale) * times, of slices."""

    def kv_block(self, layers: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> Block:
        """How the KV of a model with weights of `dtype` is stored."""

    def attention(
        self, qkv: Tensor, layer: AttentionLayer, batch: PagedBatch, visible: Tensor | None = None
    ) -> Tensor:
        """Apply RoPE, write keys and values to the cache, and attend.

        `qkv` is a slice, and may be overwritten. `visible` comes from `pick_positions`.
        """

    def pick_positions(self, qk: Tensor, layer: IndexerLayer, batch: PagedBatch) -> Tensor:
        """int32 [rows, blocks], with a bit set for each position that a row may attend to.

        A row sees the complete groups whose mean key scores highest, the earliest of equals, and
        whatever follows the last complete group. Bits after its own position mean nothing.
        `qk` is a slice of query heads and then one key head, and may be overwritten.
        """

    def convolve(self, x: Tensor, layer: Convolution, batch: PagedBatch) -> Tensor:
        """SiLU of a slice's convolution. Inputs before position 0 are zeros."""

    def matrix_floats(self, key_dim: int, value_dim: int) -> int:
        """How much of a recurrent block one head of the delta rule takes."""

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, layer: DeltaLayer, batch: PagedBatch
    ) -> Tensor:
        """Write each token's value to its matrices under its key, and read them with its query.

        `gates` is a slice of the output's gates, each head's strength, and each head's step.
        """

    def blend_streams(self, streams: Tensor, gates: Tensor, count: int) -> Tensor:
        """The mean of sigmoid(gates) * streams, where a row is `count` streams side by side."""

    def add_to_streams(self, streams: Tensor, update: Tensor, gates: Tensor) -> None:
        """Add 2 * sigmoid(gate / count) * update to each. `gates` is a slice, [rows, count]."""

    def match_streams(self, streams: Tensor, keys: Tensor, count: int) -> Tensor:
        """[rows, count]: the sigmoid of the signed root of stream . key / sqrt(width)."""

    def log_softmax(self, logits: Tensor) -> Tensor: ...

    def sample(self, logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
        """Pick an int32 token from each row. Tokens that tie at a filter's edge all pass it."""
