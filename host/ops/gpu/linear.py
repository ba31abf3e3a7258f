"""Matmuls, by cuBLAS: inputs are rounded to the weights' type, and sums are float32."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from hookspecs.ops import Gate, Norm
from host.ops.gpu import rows


class DeviceLinear:
    """All parts are one matrix. A weight update writes into it, so captured steps stay valid."""

    def __init__(
        self,
        device: torch.device,
        inputs: int,
        parts: Sequence[int],
        dtype: torch.dtype,
        gate: Gate | None,
        rounds: Callable[[], bool],
    ) -> None:
        """Unless it `rounds`, inputs stay float32, and each matmul copies its matrix to float32."""
        self._rounds = rounds
        self._device, self._dtype, self._gate = device, dtype, gate
        self._inputs, self._parts = inputs, list(parts)
        self._bias: Tensor | None = None

    @cached_property
    def _weight(self) -> Tensor:
        """Not allocated before it is loaded, so that a model too large is refused with its size."""
        return torch.empty(sum(self._parts), self._inputs, dtype=self._dtype, device=self._device)

    def load(self, part: int, weight: Tensor) -> None:
        self._weight.split(self._parts)[part].copy_(weight)

    def load_bias(self, part: int, bias: Tensor) -> None:
        if self._bias is None:
            self._bias = torch.zeros(sum(self._parts), device=self._device)
        self._bias.split(self._parts)[part].copy_(bias)

    def bias(self, part: int) -> Tensor:
        assert self._bias is not None
        return self._bias.split_with_sizes(self._parts)[part]

    def __call__(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        dtype = self._dtype if self._rounds() else torch.float32
        if norm:
            x = rows.normalize(torch.empty(x.shape, dtype=dtype, device=x.device), x, norm)
        out = _multiply(x.to(dtype), self._weight.to(dtype), dtype if self._gate else torch.float32)
        if self._bias is not None:
            out += self._bias
        if self._gate:
            gate, up = out.chunk(2, dim=1)
            return rows.activate(gate, self._gate, 1, up, dtype)
        return out

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        # addmm would save a launch, but some versions of torch refuse a float32 addend here.
        residual += self(x)

    def rows(self, ids: Tensor) -> Tensor:
        return self._weight.index_select(0, ids).float()


def _multiply(x: Tensor, weight: Tensor, result: torch.dtype) -> Tensor:
    if x.device.type == "cpu":  # It has no mixed matmul, and its 16-bit ones are slow.
        return torch.mm(x.float(), weight.float().T).to(result)
    return torch.mm(x, weight.T) if x.dtype == result else torch.mm(x, weight.T, out_dtype=result)
