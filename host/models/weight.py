"""The places that a checkpoint's tensors are loaded into."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from hookspecs.models import Fused

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INT8_BYTES = 34 / 32
"""Of a weight, with its share of a scale."""


class Stored(NamedTuple):
    """A tensor of the checkpoint. Its type is None if no weight can have it."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None


@dataclass(frozen=True)
class Weight:
    """A place for one of the checkpoint's tensors."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    """What its values are rounded to."""
    load: Callable[[Tensor], object]
    own: tuple[slice, ...] = ()
    """The slice that this rank holds, which is what `load` takes."""
    fused: Fused | None = None
    """Where it is in the checkpoints that store it together with others."""
    fixed: Tensor | None = None
    """The only values that it may have, where the config determines them."""
    provided: bool = False
    """Whether a plugin holds it, so that it is never loaded."""
    quantized: bool = False

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * (INT8_BYTES if self.quantized else self.dtype.itemsize))

    @property
    def stored_types(self) -> tuple[torch.dtype, ...]:
        return FLOATS if self.dtype in FLOATS else (self.dtype,)


class RowsWanted(NamedTuple):
    name: str
    weights: Sequence[str]
    """Their rows, end to end, are the table."""
    rows: int
    width: int
    rows_per_token: int


class Rows(Protocol):
    """A table's rows, as they are stored."""

    def prefetch(self, ids: Tensor) -> None: ...

    def take(self) -> Tensor:
        """Those of the last `prefetch`. They are valid until the next."""
