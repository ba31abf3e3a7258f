"""Linear layers. Inputs are rounded to the weights' type, and sums are float32."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hookspecs.ops import Gate, Norm
from host.ops.gpu import matmul, rows
from host.ops.gpu.matrices import Matrices, Matrix

MOST_PACKED_ROWS = 128
"""For more, it is quicker to dequantize a matrix once and let cuBLAS multiply it."""


@dataclass
class Policy:
    """How a back end's layers multiply."""

    programs: int
    """How many fill the device."""
    invariant: bool
    rounds: bool = True
    """If not, inputs stay float32, and each matmul copies its matrix to float32."""


def _plus(sums: Tensor, extra: Tensor | None) -> Tensor:
    if extra is not None:
        sums[0].add_(extra)
    return sums


class DeviceLinear:
    def __init__(
        self, policy: Policy, matrices: Matrices, gate: Gate | None, expert: int = 0
    ) -> None:
        self._policy, self._matrices, self._gate, self._expert = policy, matrices, gate, expert
        self._outputs = sum(matrices.parts)
        self._bias: Tensor | None = None

    @cached_property
    def _runs(self) -> dict[int, Matrix]:
        return {start: one.expert(self._expert) for start, one in self._matrices.runs.items()}

    def load(self, part: int, weight: Any) -> None:
        self._matrices.load(self._expert, part, weight)

    def load_bias(self, part: int, bias: Tensor) -> None:
        if self._bias is None:
            self._bias = torch.zeros(self._outputs, device=self._matrices.device)
        self._bias.split(self._matrices.parts)[part].copy_(bias)

    def bias(self, part: int) -> Tensor:
        assert self._bias is not None
        return self._bias.split_with_sizes(self._matrices.parts)[part]

    def __call__(self, x: Tensor, norm: Norm | None = None, extra: Tensor | None = None) -> Tensor:
        dtype = self._input_type()
        if norm:
            x = rows.normalize(torch.empty(x.shape, dtype=dtype, device=x.device), x, norm)
        result = dtype if self._gate else torch.float32
        sums = _plus(self._sums(x, result), extra)
        if len(sums) == 1 and self._bias is None and not self._gate:
            return sums[0]
        width = self._outputs // 2 if self._gate else self._outputs
        out = torch.empty(len(x), width, dtype=result, device=x.device)
        return rows.finish(out, sums, self._bias, self._gate)

    def add_to(self, residual: Tensor, x: Tensor, extra: Tensor | None = None) -> None:
        sums = _plus(self._sums(x, torch.float32), extra)
        rows.finish(residual, sums, self._bias, self._gate, add=True)

    def rows(self, ids: Tensor) -> Tensor:
        if len(self._runs) == 1:
            return matmul.unpack(self._runs[0], ids, torch.float32)
        out = torch.zeros(len(ids), self._matrices.inputs, device=ids.device)
        for start, matrix in self._runs.items():
            own = (ids - start).clamp_(0, matrix.values.shape[1] - 1)
            out = matmul.unpack(matrix, own, torch.float32).where((ids >= start)[:, None], out)
        return out

    def _input_type(self) -> torch.dtype:
        dtype, *others = {matrix.dtype for matrix in self._runs.values()}
        return dtype if self._policy.rounds and not others else torch.float32

    def _sums(self, x: Tensor, result: torch.dtype) -> Tensor:
        """[splits, rows, outputs], in the type `result` unless they are split."""
        policy, runs, count = self._policy, self._runs, x.shape[0]
        packed = any(matrix.form for matrix in runs.values())
        if not (policy.rounds and (policy.invariant or (packed and count <= MOST_PACKED_ROWS))):
            parts = [self._by_cublas(x, matrix, result) for matrix in runs.values()]
            return (torch.cat(parts, 1) if parts[1:] else parts[0])[None]
        splits = 1 if policy.invariant else matmul.splits_for(runs[0], count, 2 * policy.programs)
        dtype = result if splits == 1 else torch.float32
        sums = torch.empty(splits, count, self._outputs, dtype=dtype, device=x.device)
        for start, matrix in runs.items():
            matmul.multiply(sums.narrow(2, start, matrix.values.shape[1]), x, matrix)
        return sums

    def _by_cublas(self, x: Tensor, matrix: Matrix, result: torch.dtype) -> Tensor:
        dtype = matrix.dtype if self._policy.rounds else torch.float32
        x, weight = x.to(dtype), matmul.unpack(matrix, None, dtype).T
        if x.device.type == "cpu":  # It has no mixed matmul, and its 16-bit ones are slow.
            return torch.mm(x.float(), weight.float()).to(result)
        return torch.mm(x, weight) if dtype == result else torch.mm(x, weight, out_dtype=result)
