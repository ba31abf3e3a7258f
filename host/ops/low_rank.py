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

    @classmethod
    def of(cls, a: Tensor, b: Tensor, panel: int) -> "Factors":
        values = torch.cat([_in_panels(a, panel), _in_panels(b, panel), a.new_zeros(panel)])
        return cls(values, len(a))


def _in_panels(matrix: Tensor, panel: int) -> Tensor:
    """With panels of one row, that is simply row by row."""
    rows = min(len(matrix), panel)
    padded = functional.pad(matrix, (0, 0, 0, -len(matrix) % rows))
    return padded.reshape(-1, rows, matrix.shape[1]).mT.flatten()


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
