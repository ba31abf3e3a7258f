"""What a model family gives the worker, and the builder that it makes its weights with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, Protocol

import torch
from msgspec import Struct
from torch import Tensor

from hookspecs import Count
from host.ops.interface import Block, Linear, Norm, Ops, PagedBatch


@dataclass(frozen=True)
class Weight:
    """A place for one of the checkpoint's tensors."""

    shape: tuple[int, ...]
    load: Callable[[Tensor], object]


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
    weights: dict[str, Weight] = field(default_factory=dict)

    def linear(
        self, inputs: int, parts: Mapping[str, int], *, bias: bool = False, gated: bool = False
    ) -> Linear:
        layer = self.ops.linear(inputs, list(parts.values()), self.dtype, gated=gated)
        for part, (name, outputs) in enumerate(parts.items()):
            self.weights[f"{name}.weight"] = Weight((outputs, inputs), partial(layer.load, part))
            if bias:
                self.weights[f"{name}.bias"] = Weight((outputs,), partial(layer.load_bias, part))
        return layer

    def norm(self, name: str, width: int, eps: float) -> Norm:
        norm = Norm(torch.empty(width), eps)
        self.weights[f"{name}.weight"] = Weight((width,), norm.weight.copy_)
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

    def build(self, builder: Builder) -> Model:
        raise NotImplementedError
