"""Checkpoints in other formats than plain safetensors. Since API 1.1.

A plugin knows a file format, and gives the host each tensor's numbers. The host knows no format,
and runs a `QuantizedMatrix` as it is stored, without rounding its weights again.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    import torch
    from torch import Tensor

__all__ = ["Checkpoint", "QuantizedMatrix", "StoredTensor"]

_BY_ROW = "codes", "scales", "zeros", "offsets", "group_scales", "group_offsets"


@dataclass(frozen=True, kw_only=True)
class QuantizedMatrix:
    """A matrix of [outputs, inputs], in which a weight is, in float32:

        (code - zero) * (scale * group_scale) + offset * group_offset

    A row's codes are cut into blocks, of which the last may be shorter. A block may be cut into
    groups. What is None is left out of the formula.
    """

    codes: Tensor
    """[rows, width]: uint8 below `2 ** bits`, or float8_e4m3fn without zeros, offsets or groups."""
    bits: int
    """From 1 to 8. In memory a code takes 4, 5, 6 or 8."""
    block_size: int
    scales: Tensor
    """[rows, blocks]: float16, bfloat16 or float32."""
    zeros: int | Tensor = 0
    """One for the whole matrix, or else uint8 [rows, blocks], which excludes `offsets`."""
    offsets: Tensor | None = None
    """Shaped and typed as `scales`."""
    group_size: int = 32
    """32, or 16 if there are no `offsets` and one zero. With groups, blocks are multiples of 32."""
    group_scales: Tensor | None = None
    """int8 [rows, groups]."""
    group_offsets: Tensor | None = None
    """The same."""
    table: Sequence[int] | None = None
    """16 numbers from -128 to 127, for which codes of 4 bits stand. It excludes `zeros`."""
    columns: Tensor | None = None
    """int32 [width]: which input each column of `codes` multiplies, or -1 for none.

    Every input has exactly one. Use it where a block's weights are not neighbours.
    """

    @property
    def shape(self) -> tuple[int, int]:
        rows, width = self.codes.shape
        return rows, width if self.columns is None else int((self.columns >= 0).sum())

    def take_rows(self, rows: slice | Tensor) -> QuantizedMatrix:
        """Some of its rows, or its rows in another order."""
        fields = {name: getattr(self, name) for name in _BY_ROW}
        return replace(self, **{n: t[rows] for n, t in fields.items() if hasattr(t, "shape")})

    def dequantize(self) -> Tensor:
        """float32 [outputs, inputs]."""
        width = self.codes.shape[1]

        def spread(values: Tensor | None, size: int, absent: int) -> Tensor | int:
            return (
                absent
                if values is None
                else values.float().repeat_interleave(min(size, width), 1)[:, :width]
            )

        block, group = self.block_size, self.group_size
        out = self.codes.float()
        if self.table:
            out = out.new_tensor(self.table)[self.codes.int()]
        out -= self.zeros if isinstance(self.zeros, int) else spread(self.zeros, block, 0)
        out *= spread(self.scales, block, 1) * spread(self.group_scales, group, 1)
        out += spread(self.offsets, block, 0) * spread(self.group_offsets, group, 1)
        if self.columns is None:
            return out
        return out[:, self.columns.argsort()[width - self.shape[1] :]]


class StoredTensor(NamedTuple):
    """What is known of a tensor before it is read."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None
    """That of the tensor which `read` gives. It is None for a `QuantizedMatrix`."""
    packed_bytes: int = 0
    """For a `QuantizedMatrix`, and only for one: its size in the file."""
    file: Path | None = None
    """A safetensors file that holds it as it is, under this name. Only then can it be offloaded."""


class Checkpoint(Protocol):
    """A model's tensors, with the names, shapes and values of its plain safetensors checkpoint."""

    @property
    def stored(self) -> Mapping[str, StoredTensor]:
        """List quantized experts one by one, as `experts.0.gate_proj.weight` and so on."""

    def read(self, name: str) -> Tensor | QuantizedMatrix:
        """A whole tensor, on the CPU. Raise `ConfigError` if its file is at fault.

        The host reads in the order of the names, and keeps nothing. Do not leave the file mapped,
        since its pages would count as a second copy of the weights.
        """
