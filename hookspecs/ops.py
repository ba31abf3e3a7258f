"""The operations that models are written against. Activations are float32, one row to a token.

Between operations, a model may use torch to add, multiply, divide and clamp element by element,
and to copy, concatenate and index, all of which are exact. It must not use torch's sums, matmuls or
functions such as exp: their rounding depends on a row's place in the batch, which breaks batch
invariance.

An input must be contiguous, unless it is called a slice: then it may be some neighbouring columns
of a wider matrix. Attention and gated layers may give their results in the weights' type, for a
matmul to read.
"""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from hookspecs.shards import Strip

if TYPE_CHECKING:
    import torch
    from torch import Tensor

__all__ = [
    "BLOCK_TOKENS",
    "Activation",
    "AttentionLayer",
    "Block",
    "Convolution",
    "DeltaLayer",
    "Experts",
    "Gate",
    "Gating",
    "IndexerLayer",
    "LayerNorm",
    "Linear",
    "Norm",
    "Ops",
    "PagedBatch",
    "Routes",
]

BLOCK_TOKENS = 32
"""Positions in one block of the KV cache."""

Gate = Literal["silu", "gelu"]
Activation = Gate | Literal["sigmoid", "tanh", "gelu_erf"]
"""`gelu` is GELU's approximation by tanh, and `gelu_erf` is the exact one."""


@dataclass(frozen=True, slots=True)
class Norm:
    """RMSNorm."""

    weight: Tensor
    eps: float
    streams: int = 1
    """`weight` is this many norms, side by side."""

    @property
    def width(self) -> int:
        return self.weight.numel() // self.streams


@dataclass(frozen=True, slots=True)
class LayerNorm:
    weight: Tensor
    bias: Tensor
    eps: float


@dataclass(frozen=True, slots=True)
class AttentionLayer:
    """What one layer's attention needs beside its input."""

    index: int
    """Its number among the layers that share one `kv_block`."""
    heads: int
    """Query heads, on this rank."""
    head_dim: int
    rope: Tensor | None
    """From `Builder.rope`. Only as many of a head's first elements rotate as it is wide."""
    window: int | None = None
    """For sliding-window attention: the positions that a token sees, itself included."""
    qk_norms: tuple[Norm, Norm] | None = None
    """Applied to each query and key head before RoPE. They share one epsilon."""
    v_norm: Norm | None = None
    """Applied to each value head, with that epsilon too."""
    scale: float | None = None
    """Of the scores. None is 1 / sqrt(head_dim)."""
    shared: bool = False
    """Its input is only queries: it reads the keys and values that another layer wrote."""
    sinks: Tensor | None = None
    """[heads]: a score that joins each head's softmax, and has no value."""
    rope_by_row: bool = False
    """Whether `rope` has an entry for each row of the batch, in place of each position."""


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
    silu: bool = True
    """Whether the result goes through SiLU."""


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
    """int32 [sequences, 4]: first row, rows, first row's position, first entry in `block_ids`.

    In a CUDA graph, the last sequences may have no rows.
    """
    block_ids: Tensor
    """int32: the sequences' block tables, end to end."""
    saves: Tensor | None = None
    """For a recurrent group, int32 [rows]: a block that also gets the state after that row, or -1.

    In a chunk of more than `BLOCK_TOKENS` rows, only the last row before a multiple of that can
    have one. `convolve` and `delta_rule` write their own parts of it.
    """
    token_types: Tensor | None = None
    """For an encoder, int32 [rows]: which text of a pair each token belongs to, 0 or 1."""
    media: tuple[Tensor, Tensor] | None = None
    """The rows that are media's placeholders, and their embeddings."""
    ahead: Tensor | None = None
    """int32 [rows]: how many of its chunk's later rows each sees, if media are not causal.

    No row sees further than the next one does.
    """
    axes: Tensor | None = None
    """int32 [rows, 3]: each row's position in time, height and width, if media have a grid."""

    def with_media(self, embedded: Tensor) -> Tensor:
        """The tokens' embeddings, with the placeholders' rows overwritten."""
        if self.media:
            embedded[self.media[0]] = self.media[1]
        return embedded

    def positions(self, rows: Tensor) -> Tensor:
        """The position of each of these rows in its sequence."""
        first_rows, _, starts, _ = self.chunks.unbind(1)
        return rows + (starts - first_rows)[(rows[:, None] >= first_rows).sum(1) - 1]


class Block(NamedTuple):
    """One block of a cache. A cache is a tensor of them, and begins as zeros."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strips: tuple[Strip, ...] = ()
    """Where its heads lie, for a transfer to a server that splits them differently."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def in_rows(self, rows: int) -> Block:
        """This block, as one strip of equal rows, each of which has every head in turn."""
        width = self.nbytes // rows
        return self._replace(strips=(Strip(0, rows, width, width),))


class Linear(Protocol):
    """One or more weight matrices that read the same input, in the back end's own layout.

    The parts' outputs stand side by side. A gated layer has two, and gives gate(first) * second.
    """

    def __call__(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        """With `norm`, the input is normalized first, in the same kernel."""

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        """`residual += self(x)`, in one kernel."""

    def rows(self, ids: Tensor) -> Tensor:
        """Use the matrix as an embedding table. `ids` are int32."""


class Gating(Protocol):
    """A family's own gate for its experts. It is slower than a `Gate`, which a matmul applies."""

    def __call__(self, outputs: Tensor, experts: Tensor) -> Tensor:
        """[rows, inner], from gate and up side by side, and each row's expert as int32."""


class Experts(Protocol):
    """Gated MLPs of one shape."""

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        """For each row, the weighted sum of its experts' results."""


class Ops(Protocol):
    """A back end: the C kernels, the Triton kernels or plain torch."""

    @property
    def device(self) -> torch.device:
        """Where it expects every tensor."""

    def unrounded(self) -> AbstractContextManager[None]:
        """Within it, matmuls do not round their inputs, however slow that makes them."""

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> Routes:
        """The top of a slice's softmax. Of equal logits, the lowest expert wins."""

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        """A row may be several times as wide as the norm, which then applies to each part."""

    def add_normalized(
        self, residual: Tensor, x: Tensor, norm: Norm, scale: Tensor | None = None
    ) -> None:
        """Add `normalize(x, norm)`, and multiply the sum by the one value in `scale`."""

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor: ...

    def activate(
        self, x: Tensor, activation: Activation, scale: float = 1, times: Tensor | None = None
    ) -> Tensor:
        """activation(x * scale) * times, of slices."""

    def kv_block(self, layers: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> Block:
        """How the KV of a model with weights of `dtype` is stored."""

    def attention(
        self, qkv: Tensor, layer: AttentionLayer, batch: PagedBatch, visible: Tensor | None = None
    ) -> Tensor:
        """Apply RoPE, write keys and values to the cache, and attend causally, or `ahead`.

        `qkv` is a slice of the query heads, the key heads and the value heads, side by side, and
        may be overwritten. `visible` comes from `pick_positions`.
        """

    def encoder_attention(
        self, qkv: Tensor, heads: int, batch: PagedBatch, bias: Tensor | None = None
    ) -> Tensor:
        """Each token attends to all of its chunk, which is a whole sequence. No cache is used.

        `qkv` is a slice of as many query, key and value heads. `bias` is [heads, 2 * n - 1] for
        sequences of up to n tokens. A score gets the entry at n - 1 + key - query, by position.
        """

    def pick_positions(self, qk: Tensor, layer: IndexerLayer, batch: PagedBatch) -> Tensor:
        """int32 [rows, blocks], with a bit set for each position that a row may attend to.

        A row sees the complete groups whose mean key scores highest, the earliest of equals, and
        whatever follows the last complete group. Bits after its own position mean nothing.
        `qk` is a slice of query heads and then one key head, and may be overwritten.
        """

    def convolve(self, x: Tensor, layer: Convolution, batch: PagedBatch) -> Tensor:
        """A slice's convolution. Inputs before position 0 are zeros."""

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
