"""Weight matrices in the GPU's memory: plain, or quantized as their checkpoint has them.

A row's codes take 4 bits each or else 8, in steps of `STEP`. With 4, a step's first half is in the
low nibbles and its second half in the high ones. Scales and the like are stored transposed, so
that those of neighbouring outputs are neighbours.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hookspecs.checkpoints import QuantizedMatrix
from host.ops.coded import encode
from host.ops.quantized import GROUP, dequantize

STEP = 128


class Form(NamedTuple):
    """How codes become weights. It is a constant of the kernels."""

    nibbles: bool
    fp8: bool
    zero: int
    table: int
    """Its 16 numbers, each plus 128, as the bytes of one integer. Without a table it is 0."""
    width: int
    """Codes in a row."""
    block: int
    """Codes that share a scale."""
    group: int
    """Codes that share everything: at most half a step."""


class Matrix(NamedTuple):
    """One matrix, or one for each expert. That is the first axis of every tensor."""

    values: Tensor
    """[count, outputs, inputs or bytes]"""
    inputs: int
    dtype: torch.dtype
    """What its inputs are rounded to."""
    form: Form | None = None
    terms: tuple[Tensor | None, ...] = (None,) * 5
    """[count, blocks or groups, outputs]: scales, offsets, zeros, group scales, group offsets."""
    order: Tensor | None = None
    """[count, width]: the input that each code multiplies, or -1. None is the usual order."""

    @property
    def kind(self) -> object:
        """Matrices of one kind can be experts of one layer."""
        types = [None if one is None else one.dtype for one in (*self.terms, self.order)]
        return self.dtype, self.form, types

    def expert(self, index: int) -> "Matrix":
        own = [None if one is None else one[index : index + 1] for one in self._tensors]
        return self._with(own)

    @property
    def _tensors(self) -> list[Tensor | None]:
        return [self.values, *self.terms, self.order]

    def _with(self, tensors: Sequence[Tensor | None]) -> "Matrix":
        values, *terms, order = tensors
        assert values is not None
        return self._replace(values=values, terms=tuple(terms), order=order)


def _joined(matrices: Sequence[Matrix], axes: Sequence[int], device: torch.device) -> Matrix:
    """`axes` has one for each tensor."""
    columns = zip(*(one._tensors for one in matrices), strict=True)
    return matrices[0]._with(
        [
            None if tensors[0] is None else torch.cat(tensors, axis).to(device)
            for tensors, axis in zip(columns, axes, strict=True)
        ]
    )


def _padded(values: Tensor, rows: int, columns: int, fill: int = 0) -> Tensor:
    return functional.pad(values, (0, columns - values.shape[1], 0, rows - len(values)), value=fill)


def pack(weight: Tensor | QuantizedMatrix, outputs: int, dtype: torch.dtype) -> Matrix:
    """On the host. Rows that it lacks are zeros. `dtype` is for a quantized matrix's inputs."""
    if isinstance(weight, Tensor):
        return Matrix(weight[None], weight.shape[1], weight.dtype)
    coding, (codes, *terms) = encode(weight)
    assert codes is not None
    width, block = math.ceil(codes.shape[1] / STEP) * STEP, coding.block_groups * GROUP
    grouped = coding.group_scales or coding.group_offsets
    group = weight.group_size if grouped else math.gcd(block, STEP // 2)
    table = int.from_bytes(coding.table, "little")
    form = Form(coding.bits == 4, coding.fp8, coding.zero, table, width, block, group)
    codes = _padded(codes.view(torch.uint8), outputs, width)
    if form.nibbles:
        low, high = codes.view(outputs, -1, 2, STEP // 2).unbind(2)
        codes = (low | high << 4).flatten(1)
    lengths = [math.ceil(width / block)] * 3 + [width // group] * 2
    terms = [
        None if one is None else _padded(one, outputs, length).T[None]
        for one, length in zip(terms, lengths, strict=True)
    ]
    order = None if coding.order is None else _padded(coding.order[None], 1, width, -1)
    return Matrix(codes[None], weight.shape[1], dtype, form, tuple(terms), order)


class Matrices:
    """A layer's parts, for each of `count` experts. Neighbouring parts of one form are one matrix.

    A weight update writes into it, so captured steps stay valid.
    """

    def __init__(
        self,
        device: torch.device,
        count: int,
        inputs: int,
        parts: Sequence[int],
        dtype: torch.dtype,
        as_stored: bool,
    ) -> None:
        """Parts that stay `as_stored` wait on the host until all have come."""
        self.device, self.count, self.inputs, self.parts = device, count, inputs, list(parts)
        self.runs: dict[int, Matrix] = {}
        """By their first output. None is allocated early, so that a model too large is refused."""
        self._dtype, self._as_stored = dtype, as_stored
        self._starts = [0, *accumulate(parts)]
        self._waiting: dict[tuple[int, int], Tensor | QuantizedMatrix] = {}

    def load(self, expert: int, part: int, weight: Tensor | QuantizedMatrix) -> None:
        if self._as_stored and not self.runs:
            self._waiting[expert, part] = weight
            if len(self._waiting) == self.count * len(self.parts):
                self._assemble()
            return
        if not self.runs:
            shape = self.count, self._starts[-1], self.inputs
            values = torch.empty(shape, dtype=self._dtype, device=self.device)
            self.runs[0] = Matrix(values, self.inputs, self._dtype)
        start = max(first for first in self.runs if first <= self._starts[part])
        own = slice(self._starts[part] - start, self._starts[part + 1] - start)
        assert isinstance(weight, Tensor) and not self.runs[start].form
        self.runs[start].values[expert, own].copy_(weight)

    def _assemble(self) -> None:
        def key(one: Matrix) -> object:
            return one.kind, None if one.order is None else one.order.tolist()

        start = 0
        for _, alike in groupby(map(self._stack, range(len(self.parts))), key):
            first, *others = alike
            run = [first._replace(order=None), *(one._replace(order=None) for one in others)]
            order = None if first.order is None else first.order.to(self.device)
            whole = _joined(run, [1, 2, 2, 2, 2, 2, 0], self.device)._replace(order=order)
            self.runs[start], start = whole, start + whole.values.shape[1]

    def _stack(self, part: int) -> Matrix:
        """Experts that differ in their form are dequantized."""
        weights = [self._waiting.pop((expert, part)) for expert in range(self.count)]
        packed = [pack(one, self.parts[part], self._dtype) for one in weights]
        if any(one.kind != packed[0].kind for one in packed):
            packed = [pack(dequantize(one, self._dtype), 0, self._dtype) for one in weights]
        return _joined(packed, [0] * 7, torch.device("cpu"))
