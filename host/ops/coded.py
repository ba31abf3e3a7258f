"""Native layers whose parts stay as their checkpoint has them: quantized, or in their own type."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hookspecs.checkpoints import QuantizedMatrix
from hookspecs.ops import Gate, Gating, Norm, Routes
from host.ops.gating import run_with_gating
from host.ops.interface import gate_parts
from host.ops.memory import Arena
from host.ops.quantized import FP8, GROUP, SCALE_TYPES
from host.ops.reference import ReferenceExperts


class Coding(NamedTuple):
    """See `csrc/kernels.h`."""

    bits: int
    groups: int
    block_groups: int
    zero: int
    scale_type: int
    group_scales: int
    fp8: bool
    zeros: bool
    offsets: bool
    group_offsets: bool
    table: bytes
    order: Tensor | None

    def matches(self, other: "Coding") -> bool:
        if self.order is None or other.order is None:
            return self.order is other.order and self == other
        return self[:-1] == other[:-1] and self.order.equal(other.order)


def _in_whole_groups(values: Tensor, block_size: int, fill: int) -> Tensor:
    """With each block's columns padded to a multiple of `GROUP`."""
    if block_size % GROUP:
        values = functional.pad(values, (0, -values.shape[-1] % block_size), value=fill)
        values = values.unflatten(-1, (-1, block_size))
        return functional.pad(values, (0, -block_size % GROUP), value=fill).flatten(-2)
    missing = -values.shape[-1] % GROUP
    return functional.pad(values, (0, missing), value=fill) if missing else values


def encode(m: QuantizedMatrix) -> tuple[Coding, list[Tensor | None]]:
    """Its coding, and the other arguments of the kernel `pack_coded`."""
    width, inputs = m.codes.shape[1], m.shape[1]
    block_size, plain = min(m.block_size, width), torch.arange(width, dtype=torch.int32)
    codes = _in_whole_groups(m.codes.view(torch.int8), block_size, 0)
    order = _in_whole_groups(plain if m.columns is None else m.columns, block_size, -1)
    zeros = m.zeros.view(torch.int8) if isinstance(m.zeros, Tensor) else None
    coding = Coding(
        bits=8 if m.bits == 7 else max(m.bits, 4),
        groups=len(order) // GROUP,
        block_groups=math.ceil(block_size / GROUP),
        zero=128 if m.table else m.zeros if isinstance(m.zeros, int) else 0,
        scale_type=SCALE_TYPES.index(m.scales.dtype),
        group_scales=0 if m.group_scales is None else GROUP // m.group_size,
        fp8=m.codes.dtype == FP8,
        zeros=zeros is not None,
        offsets=m.offsets is not None,
        group_offsets=m.group_offsets is not None,
        table=bytes(value + 128 for value in m.table or ()),
        order=None if order[:inputs].equal(plain[:inputs]) else order.clone(),
    )
    tensors = codes, m.scales, m.offsets, zeros, m.group_scales, m.group_offsets
    return coding, [None if one is None else one.contiguous() for one in tensors]


class Stack:
    """Matrices of one shape, end to end. The first to be loaded decides the form of all."""

    def __init__(self, kernels: ModuleType, arena: Arena, count: int, outputs: int) -> None:
        self.whole: Any = None
        """As the kernels take it, or None if a matrix is elsewhere because its form differs."""
        group = kernels.PANEL_GROUP
        self.panels: int = math.ceil(outputs / (kernels.PANEL * group)) * group
        self._kernels, self._arena, self._count = kernels, arena, count
        self._form: Coding | torch.dtype | None = None

    def load(self, index: int, weight: Tensor | QuantizedMatrix, earlier: Any = None) -> Any:
        """Returns the matrix as the kernels take it. An update goes into the `earlier` one."""
        if isinstance(weight, Tensor):
            matrix = (
                self._place(index, weight.dtype, weight.shape[1]) if earlier is None else earlier
            )
            outputs = torch.arange(len(weight), dtype=torch.int32)
            self._kernels.pack(matrix, weight.to(matrix.dtype).contiguous(), outputs)
            return matrix
        coding, tensors = encode(weight)
        matrix = self._place(index, coding), coding
        if len(weight.codes):  # The last rank's share of a small vocabulary may be empty.
            self._kernels.pack_coded(matrix, *tensors)
        return matrix

    def _place(self, index: int, form: Coding | torch.dtype, inputs: int = 0) -> Tensor:
        if isinstance(form, Coding):
            length, dtype = self._kernels.coded_panel_bytes(form), torch.int8
        else:
            length, dtype = inputs * self._kernels.PANEL, form
        if (first := self._form) is None:
            self._form = form
            self._memory = self._arena.zeros((self._count, self.panels, length), dtype)
            self.whole = (self._memory, form) if isinstance(form, Coding) else self._memory
        elif not (
            form.matches(first)
            if isinstance(form, Coding) and isinstance(first, Coding)
            else form == first
        ):
            self.whole = None
            return self._arena.zeros((self.panels, length), dtype)
        return self._memory[index]


class CodedLinear:
    """Each part is a matrix of its own, since the parts of one layer may differ in their form."""

    def __init__(
        self,
        kernels: ModuleType,
        stacks: Sequence[Stack],
        inputs: int,
        parts: Sequence[int],
        gate: Gate | None,
        index: int = 0,
    ) -> None:
        self._kernels, self._stacks, self._index, self._inputs = kernels, stacks, index, inputs
        self._matrices: list[Any] = [None] * len(parts)
        self._biases: list[Tensor | None] = [None] * len(parts)
        self._width = parts[0] if gate else sum(parts)
        *self._starts, _ = edges = [0, *accumulate(parts)]
        self._ends = [(kernels.STORE, start, stop) for start, stop in pairwise(edges)]
        if gate:
            self._ends[1] = getattr(kernels, f"{gate.upper()}_TIMES"), 0, self._width

    def load(self, part: int, weight: Tensor | QuantizedMatrix) -> None:
        self._matrices[part] = self._stacks[part].load(self._index, weight, self._matrices[part])

    def load_bias(self, part: int, bias: Tensor) -> None:
        if (padded := self._biases[part]) is None:
            padded = torch.zeros(self._stacks[part].panels * self._kernels.PANEL)
        padded[: len(bias)], self._biases[part] = bias, padded

    def bias(self, part: int) -> Tensor:
        padded, (_, start, stop) = self._biases[part], self._ends[part]
        assert padded is not None
        return padded[: stop - start]

    def __call__(self, x: Tensor, norm: Norm | None = None, extra: Tensor | None = None) -> Tensor:
        out = torch.empty(x.shape[0], self._width)
        weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
        parts = zip(self._matrices, self._biases, self._ends, self._starts, strict=True)
        for matrix, bias, end, column in parts:
            self._kernels.linear(out, x, matrix, bias, weight, eps, *end, extra, column)
        return out

    def add_to(self, residual: Tensor, x: Tensor, extra: Tensor | None = None) -> None:
        for matrix, bias, (_, *span) in zip(self._matrices, self._biases, self._ends, strict=True):
            end = self._kernels.ADD, *span
            self._kernels.linear(residual, x, matrix, bias, None, 0.0, *end, extra, span[0])

    def rows(self, ids: Tensor) -> Tensor:
        if len(self._matrices) == 1:
            return self._unpack(0, ids)
        out, starts = torch.empty(len(ids), self._inputs), self._starts
        parts = torch.bucketize(ids, ids.new_tensor(starts), right=True) - 1
        for part in parts.unique().tolist():
            own = parts == part
            out[own] = self._unpack(part, ids[own] - starts[part])
        return out

    def _unpack(self, part: int, ids: Tensor) -> Tensor:
        out = torch.empty(ids.shape[0], self._inputs)
        self._kernels.unpack(self._matrices[part], out, ids)
        return out


class CodedExperts:
    """One call runs them all, unless they differ in their form, as with GPTQ's act-order."""

    def __init__(
        self,
        kernels: ModuleType,
        arena: Arena,
        count: int,
        width: int,
        inner: int,
        gate: Gate | Gating,
    ) -> None:
        fused, self._gating = gate_parts(gate)
        self._stacks = stacks = [Stack(kernels, arena, count, n) for n in (inner, inner, width)]
        self.gate_up = [
            CodedLinear(kernels, stacks[:2], width, [inner] * 2, fused, e) for e in range(count)
        ]
        self.down = [
            CodedLinear(kernels, stacks[2:], inner, [width], None, e) for e in range(count)
        ]
        self._kernels, self._inner = kernels, inner
        self._ending = fused and getattr(kernels, f"{fused.upper()}_TIMES")

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        gate, up, down = (stack.whole for stack in self._stacks)
        if gate is None or up is None or down is None:
            return ReferenceExperts(self.gate_up, self.down, self._gating)(x, routes)
        if self._gating:
            matrices = [gate, up], down, self._inner
            return run_with_gating(self._kernels, x, routes, *matrices, self._gating)
        out = torch.empty_like(x)
        self._kernels.experts(out, x, *routes, gate, down, self._inner, self._ending, up)
        return out
