"""The places that a checkpoint's tensors are loaded into."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from hookspecs.checkpoints import QuantizedMatrix
from hookspecs.models import Fused
from host.models.variants import Sites
from host.ops.interface import LoadableLinear
from host.ops.quantized import dequantize, take_inputs

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INT8_BYTES = 34 / 32
"""Of a weight, with its share of a scale."""
READ_ROWS = 1024
"""Of a matrix at once, since a GPU's memory is full of cache."""


Values = Tensor | QuantizedMatrix
Index = tuple[slice | Tensor, ...]
"""Only its first axis may be a tensor."""


def shape_at(shape: Sequence[int], at: Index) -> tuple[int, ...]:
    lengths = [
        len(range(size)[axis] if isinstance(axis, slice) else axis)
        for size, axis in zip(shape, at, strict=False)
    ]
    return *lengths, *shape[len(at) :]


def select(values: Values, at: Index | tuple[int | slice, ...]) -> Values:
    """`values[at]`."""
    if not at:
        return values
    if isinstance(values, Tensor) or any(isinstance(axis, int) for axis in at):
        return dequantize(values)[at]
    rows, *inputs = cast(tuple[slice, ...], at)
    return take_inputs(values.take_rows(rows), *inputs) if inputs else values.take_rows(rows)


def within(values: Values, part: Fused) -> Values:
    """A weight's part of the stored tensor that holds it. Of a tensor, it is a view."""
    return select(dequantize(values).mT if part.transposed else values, part.at)


@dataclass(frozen=True)
class Weight:
    """A place for one of the checkpoint's tensors."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    """What its values are rounded to."""
    load: Callable[[Any], object]
    own: Index = ()
    """The slice that this rank holds, which is what `load` takes."""
    fused: Fused | None = None
    """Where it is in the checkpoints that store it together with others."""
    fixed: Tensor | None = None
    """The only values that it may have, where the config determines them."""
    provided: bool = False
    """Whether a plugin holds it, so that it is never loaded."""
    quantized: bool = False
    """Whether `--quantization` applies to it."""
    packs: bool = False
    """Whether `load` takes a `QuantizedMatrix` too."""
    packed_bytes: int = 0
    """Its size, if the checkpoint has it as one and it is kept so."""
    read: Callable[[], Tensor] | None = None
    """The live values of `own`."""
    scattered: bool = False
    """Whether `load` keeps only a part of what it takes. `read` gives zeros for the rest."""
    sites: Callable[[], Sites | None] = lambda: None
    """Where a variant adds to it, if one can."""

    @property
    def nbytes(self) -> int:
        each = INT8_BYTES if self.quantized else self.dtype.itemsize
        return self.packed_bytes or int(math.prod(self.shape) * each)

    @property
    def stored_types(self) -> tuple[torch.dtype, ...]:
        return FLOATS if self.dtype in FLOATS else (self.dtype,)


def read_rows(layer: LoadableLinear, rows: range, inputs: int, device: torch.device) -> Tensor:
    """float32, on the CPU."""
    out = torch.empty(len(rows), inputs)
    for at in range(0, len(rows), READ_ROWS):
        some = rows[at : at + READ_ROWS]
        ids = torch.arange(some.start, some.stop, dtype=torch.int32, device=device)
        out[at : at + READ_ROWS].copy_(layer.rows(ids))
    return out


class RowsWanted(NamedTuple):
    name: str
    weights: Sequence[str]
    """Their rows, end to end, are the table."""
    rows: int
    width: int
    rows_per_token: int


class Rows(Protocol):
    """A table's rows, as they are stored."""

    def take(self, ids: Tensor) -> Tensor:
        """They are valid until the next pass."""


class RemoteRows(Rows, Protocol):
    """Rows that are outside the worker. `take` gives those of the last `prefetch`."""

    def prefetch(self, ids: Tensor) -> None:
        """`ids` are on the host."""

    def receive(self) -> None:
        """Wait for them, and put them where `take` reads. `take` does it if nobody has."""
