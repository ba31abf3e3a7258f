"""The low-rank factors of a layer's variants, as every back end holds them."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from host.ops.device import upload


class Factors(NamedTuple):
    """A, and then B. See `csrc/kernels.h`."""

    values: Tensor
    rank: int


def pack_factors(a: Tensor, b: Tensor, panel: int) -> Tensor:
    """In panels of one row, they are simply row by row."""

    def in_panels(matrix: Tensor) -> Tensor:
        rows = min(len(matrix), panel)
        padded = functional.pad(matrix, (0, 0, 0, -len(matrix) % rows))
        return padded.unflatten(0, (-1, rows)).mT.flatten()

    return torch.cat([in_panels(a), in_panels(b), a.new_zeros(panel)])


class FactorTable:
    """Lists addresses, so that a captured step serves any mix of variants.

    `factors` are by slot and part. Slot 0 is the base model's, and has none.
    """

    def __init__(
        self, factors: Mapping[tuple[int, int], Factors], slots: int, parts: Sequence[int]
    ) -> None:
        self.factors = dict(factors)
        self.parts = parts
        self.columns = list(pairwise(accumulate(parts, initial=0)))
        self.most_rank = max(one.rank for one in factors.values())
        first = next(iter(factors.values())).values
        self.dtype = first.dtype
        found = {key: (one.values.data_ptr(), one.rank) for key, one in factors.items()}
        entries = [
            [(*found.get((slot, part), (0, 0)), *ends) for part, ends in enumerate(self.columns)]
            for slot in range(slots)
        ]
        self.entries = upload(torch.tensor(entries), first.device)
        """int64 [slots, parts, 4]: an address, a rank, and where the outputs start and stop."""
        self.words = self.entries.view(torch.int32)
        """The same, for the C kernels, which take no int64."""
