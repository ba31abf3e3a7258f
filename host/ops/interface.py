"""The operations that models are written against. Activations are float32, one row to a token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

BLOCK_TOKENS = 32
"""Positions in one block of the KV cache."""


@dataclass(frozen=True, slots=True)
class Norm:
    """RMS normalisation."""

    weight: Tensor
    eps: float


@dataclass(frozen=True, slots=True)
class AttentionLayer:
    """What one layer's attention needs beside its input."""

    index: int
    """Its place in a block of the cache."""
    heads: int
    rope: Tensor
    """[position, head_dim]: the cosines, then the sines."""
    window: int | None = None
    """Positions that a token sees, itself included."""
    qk_norms: tuple[Norm, Norm] | None = None
    """Applied to each query and key head before RoPE. They share one epsilon."""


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

    The parts' outputs stand side by side. A gated layer has two, and gives silu(first) * second.
    """

    def load(self, part: int, weight: Tensor) -> None: ...

    def load_bias(self, part: int, bias: Tensor) -> None: ...

    def __call__(self, x: Tensor, norm: Norm | None = None) -> Tensor: ...

    def add_to(self, residual: Tensor, x: Tensor) -> None: ...

    def rows(self, ids: Tensor) -> Tensor:
        """Use the matrix as an embedding table. `ids` are int32."""


class Ops(Protocol):
    """A back end."""

    name: str

    def linear(
        self, inputs: int, parts: Sequence[int], dtype: torch.dtype, *, gated: bool = False
    ) -> Linear: ...

    def kv_block(self, layers: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> Block:
        """How the KV of a model with weights of `dtype` is stored."""

    def attention(self, qkv: Tensor, layer: AttentionLayer, batch: PagedBatch) -> Tensor:
        """Apply RoPE, write keys and values to the cache, and attend. It may overwrite `qkv`."""

    def log_softmax(self, logits: Tensor) -> Tensor: ...

    def sample(self, logits: Tensor, settings: Sequence[Sampling]) -> list[int]:
        """Pick a token from each row. Tokens that tie at a filter's edge all pass it."""
