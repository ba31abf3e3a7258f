"""Layers whose matrices are split across the ranks of tensor parallelism."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hookspecs.ops import Experts, Linear, Norm, Routes
from host.ops.interface import LoadableLinear


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    gather: Callable[[Tensor], Sequence[Tensor]] = lambda tensor: [tensor]
    """Every rank's tensor, in the order of the ranks."""

    def share(self, length: int) -> slice:
        """This rank's part of an axis. Where the axis does not divide, the last are shorter."""
        step = -(-length // self.size)
        return slice(min(self.rank * step, length), min((self.rank + 1) * step, length))

    def rows(self, sections: Sequence[int], head_dim: int = 1) -> slice | Tensor:
        """This rank's heads of each section of an axis. With too few, neighbours hold the same."""
        runs, offset = [], 0
        for length in sections:
            heads = length // head_dim
            start = offset + self.rank * heads // self.size * head_dim
            runs.append(slice(start, start + max(heads // self.size, 1) * head_dim))
            offset += length
        return torch.cat([torch.arange(offset)[run] for run in runs]) if runs[1:] else runs[0]

    def sum(self, partial: Tensor) -> Tensor:
        """An all-reduce in rank order. The library's order would depend on the batch size."""
        total, *others = self.gather(partial)
        for other in others:
            total += other
        return total


class SplitLinear:
    """Implements `Linear` on this rank's part of a matrix: it loads `held`, and runs `own`."""

    def __init__(self, held: LoadableLinear, own: Linear, ranks: Ranks) -> None:
        self._held = held
        self._own = own
        self._ranks = ranks

    def load(self, part: int, weight: Any) -> None:
        self._held.load(part, weight)

    def load_bias(self, part: int, bias: Tensor) -> None:
        self._held.load_bias(part, bias)

    def bias(self, part: int) -> Tensor:
        return self._held.bias(part)

    def __call__(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        raise NotImplementedError

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        residual += self(x)

    def rows(self, ids: Tensor) -> Tensor:
        raise NotImplementedError


class SplitInputs(SplitLinear):
    """Each rank has some of the inputs, and so a partial sum of every output."""

    def load_bias(self, part: int, bias: Tensor) -> None:
        if self._ranks.rank == 0:
            super().load_bias(part, bias)

    def bias(self, part: int) -> Tensor:
        return super().bias(part) if self._ranks.rank == 0 else torch.zeros(())

    def __call__(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        assert norm is None, "a norm needs all of the inputs"
        return self._ranks.sum(self._own(x))


class SplitVocabulary(SplitLinear):
    """Each rank has some of the tokens' rows, padded with zeros to the first rank's `length`."""

    def __init__(
        self, held: LoadableLinear, own: Linear, ranks: Ranks, vocab_size: int, length: int
    ) -> None:
        super().__init__(held, own, ranks)
        self._vocab_size = vocab_size
        self._length = length

    def load(self, part: int, weight: Any) -> None:
        if isinstance(weight, Tensor) and (missing := self._length - len(weight)):
            weight = torch.nn.functional.pad(weight, (0, 0, 0, missing))
        super().load(part, weight)

    def __call__(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        logits = torch.cat([*self._ranks.gather(self._own(x, norm))], dim=1)
        return logits[:, : self._vocab_size].contiguous()

    def rows(self, ids: Tensor) -> Tensor:
        candidates = torch.stack([*self._ranks.gather(self._own.rows(ids % self._length))])
        return candidates[ids // self._length, torch.arange(len(ids), device=ids.device)]


@dataclass
class SplitExperts:
    """Each rank has a share of every expert's inner width, and so a partial sum."""

    own: Experts
    ranks: Ranks

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        return self.ranks.sum(self.own(x, routes))
