"""What a model family gives the worker, and the builder that it makes its weights with."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, Protocol

import torch
from msgspec import Struct
from torch import Tensor

from hookspecs import Count
from host.models.parallel import Ranks, SplitInputs, SplitVocabulary
from host.ops.interface import Block, Linear, Norm, Ops, PagedBatch


@dataclass(frozen=True)
class Weight:
    """A place for one of the checkpoint's tensors."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    """What its values are rounded to."""
    load: Callable[[Tensor], object]
    own: tuple[slice, ...] = ()
    """The slice that this rank holds, which is what `load` takes."""


@dataclass(frozen=True)
class StateGroup:
    """One kind of per-request state: blocks of attention's KV, or one recurrent block each."""

    name: str
    kind: Literal["attention", "recurrent"]
    block: Block


@dataclass
class Builder:
    """Makes layers on a back end, and records which tensor fills each of them."""

    ops: Ops
    dtype: torch.dtype
    max_positions: int
    ranks: Ranks
    weights: dict[str, Weight] = field(default_factory=dict)

    def linear(
        self,
        inputs: int,
        parts: Mapping[str, int],
        *,
        bias: bool = False,
        gated: bool = False,
        split: Literal["inputs", "outputs"] | None = None,
    ) -> Linear:
        """Sizes are whole. Each rank then reads or gives only its share of the `split` side."""
        ranks = self.ranks
        split = split if ranks.size > 1 else None
        width = inputs // ranks.size if split == "inputs" else inputs
        sizes = [n // ranks.size if split == "outputs" else n for n in parts.values()]
        layer = self.ops.linear(width, sizes, self.dtype, gated=gated)
        if split == "inputs":
            layer = SplitInputs(layer, ranks)
        for part, (name, outputs) in enumerate(parts.items()):
            rows = (ranks.share(outputs),) if split == "outputs" else ()
            own = (slice(None), ranks.share(inputs)) if split == "inputs" else rows
            load = partial(layer.load, part)
            self.weights[f"{name}.weight"] = Weight((outputs, inputs), self.dtype, load, own)
            if bias:
                load = partial(layer.load_bias, part)
                self.weights[f"{name}.bias"] = Weight((outputs,), torch.float32, load, rows)
        return layer

    def vocabulary(self, name: str, tokens: int, width: int) -> Linear:
        """An embedding table or a head. It is split across the ranks, but gives whole results."""
        if self.ranks.size == 1:
            return self.linear(width, {name: tokens})
        length = math.ceil(tokens / self.ranks.size)
        own = self.ops.linear(width, [length], self.dtype)
        layer = SplitVocabulary(own, self.ranks, tokens, length)
        self.weights[f"{name}.weight"] = Weight(
            (tokens, width), self.dtype, partial(layer.load, 0), (self.ranks.share(tokens),)
        )
        return layer

    def norm(self, name: str, width: int, eps: float) -> Norm:
        norm = Norm(torch.empty(width), eps)
        self.weights[f"{name}.weight"] = Weight((width,), torch.float32, norm.weight.copy_)
        return norm


class Model(Protocol):
    @property
    def state_groups(self) -> Sequence[StateGroup]: ...

    def forward(self, token_ids: Tensor, state: Sequence[PagedBatch]) -> Tensor:
        """Each token's hidden state. `state` has an entry for each of `state_groups`."""

    def logits(self, hidden: Tensor) -> Tensor: ...


class ModelConfig(Struct, frozen=True, kw_only=True):
    """The fields of config.json that a family reads, with the defaults of its format."""

    vocab_size: Count
    max_position_embeddings: Count = 2048
    tie_word_embeddings: bool = False

    @property
    def most_ranks(self) -> int:
        """The model can be split across any divisor of this."""
        return 1

    def build(self, builder: Builder) -> Model:
        raise NotImplementedError
