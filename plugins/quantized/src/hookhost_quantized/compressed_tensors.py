"""compressed-tensors, as llm-compressor writes it.

A module has `weight` in int8 or FP8, or else `weight_packed`, which is packed along the inputs.
Integers are signed, and are packed with half their range added.
"""

import math
import re
from typing import Annotated, Any, Literal

import torch
from msgspec import Meta, Struct
from torch import Tensor

from hookhost_quantized.fp8 import Size
from hookhost_quantized.module import Matrix, Module, Read, Shape, before
from hookhost_quantized.mxfp4 import BLOCK, unpack_mxfp4
from hookhost_quantized.packing import (
    EXPONENTS,
    FLOATS,
    FP8,
    INDICES,
    WORDS,
    as_floats,
    by_row,
    shared_zero,
    sorted_by_group,
    unpack_bits,
    words,
)
from hookspecs import ConfigError
from hookspecs.checkpoints import QuantizedMatrix, StoredTensor

LAYOUTS = (
    "dense",
    "float-quantized",
    "int-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "naive-quantized",
    "pack-quantized",
)


class Scheme(Struct):
    """How a config group's weights are quantized."""

    num_bits: Annotated[int, Meta(ge=1, le=8)] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: Annotated[int, Meta(ge=-1)] | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: str | bool | None = None

    def __post_init__(self) -> None:
        if self.type == "float":
            if self.num_bits == 4 and self.group_size != BLOCK:
                raise ValueError("NVFP4 is not supported; of the 4-bit floats, only MXFP4 is")
            if self.num_bits not in (4, 8) or not self.symmetric:
                raise ValueError("floats must be symmetric, and have 4 or 8 bits")
        if self.strategy not in (None, "tensor", "channel", "group", "block"):
            raise ValueError(f"the strategy {self.strategy!r} is not supported")

    def matrix(self, module: Module) -> Matrix:
        if (self.type, self.num_bits) == ("float", 4):
            return _mxfp4(module)
        rows, width = self._require_codes(module)
        block_rows, block_size = self._tile(rows, width)
        grid = math.ceil(rows / block_rows), math.ceil(width / block_size)
        shapes: list[Shape] = [grid, (1,), ()] if grid == (1, 1) else [grid]
        module.require("_scale", FLOATS + EXPONENTS, *shapes)
        if has_zeros := not self.symmetric or "_zero_point" in module:
            if module.dtype("_zero_point") in WORDS:
                module.require("_zero_point", WORDS, (words(grid[0], self.num_bits), grid[1]))
            else:
                module.require("_zero_point", [torch.int8, FP8], *shapes)
        if has_g_idx := self.actorder in ("group", True) or "_g_idx" in module:
            module.require("_g_idx", INDICES, (width,))

        def unpack(read: Read) -> QuantizedMatrix:
            zeros: int | Tensor = self._offset
            if has_zeros and self.type == "int":
                stored = read("_zero_point")
                stored = stored.reshape(-1, grid[1]).T  # If packed, then along the outputs.
                zeros = shared_zero(by_row(self._codes(stored, grid[0]).T, rows, block_rows))
            matrix = QuantizedMatrix(
                codes=self._codes(read("_packed" if "_packed" in module else ""), width),
                bits=self.num_bits,
                block_size=block_size,
                scales=by_row(as_floats(read("_scale")), rows, block_rows),
                zeros=zeros,
            )
            # Without act-order, some versions leave a g_idx that is filled with -1.
            if has_g_idx and (g_idx := read("_g_idx")).max() >= 0:
                return sorted_by_group(matrix, g_idx, module.name)
            return matrix

        return Matrix((rows, width), unpack)

    @property
    def _offset(self) -> int:
        return 1 << self.num_bits - 1 if self.type == "int" else 0

    def _require_codes(self, module: Module) -> Shape:
        if self.type == "float" or not ("_packed" in module or "_shape" in module):
            return module.require("", [FP8 if self.type == "float" else torch.int8], (-1, -1))
        module.require("_shape", INDICES, (2,))
        rows, width = module.read("_shape", 0 if module.projections else None).tolist()
        module.require("_packed", WORDS, (rows, words(width, self.num_bits)))
        return rows, width

    def _tile(self, rows: int, width: int) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        if self.block_structure:
            return self.block_structure
        if self.group_size and self.group_size > 0:
            return 1, self.group_size
        return 1 if self.strategy == "channel" or self.group_size else rows, width

    def _codes(self, stored: Tensor, count: int) -> Tensor:
        """`count` is how many a packed row has."""
        if stored.dtype in WORDS:
            return unpack_bits(stored, self.num_bits, count)
        return stored if stored.dtype == FP8 else stored.view(torch.uint8).add_(self._offset)


class Group(Struct):
    targets: list[str] = []
    weights: Scheme | None = None
    format: str | None = None

    def names(self, module: str) -> bool:
        """Other targets are classes, of which a file tells nothing."""
        patterns = (one.removeprefix("re:") for one in self.targets if one.startswith("re:"))
        try:
            return module in self.targets or any(re.match(one, module) for one in patterns)
        except re.error as error:
            raise ConfigError(f"config.json: the target {error.pattern!r}: {error}") from None


class CompressedTensors(Struct):
    config_groups: dict[str, Group] | None = None
    format: str | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        for layout in self.format, *(one.format for one in (self.config_groups or {}).values()):
            if layout not in (None, *LAYOUTS):
                raise ValueError(f"the format {layout!r} is not supported")
        # A sparse model that is stored dense is an ordinary one with many zeros.
        if (sparsity := (self.sparsity_config or {}).get("format", "dense")) != "dense":
            raise ValueError(f"sparsity ({sparsity}) is not supported")
        if self.transform_config:
            raise ValueError("transforms (transform_config) are not supported")

    def prefix(self, name: str, stored: StoredTensor) -> str | None:
        if name.endswith(".weight_scale"):
            return name.removesuffix("_scale")
        is_weight = stored.dtype in (torch.int8, FP8) and name.endswith((".weight", "_proj"))
        return name if is_weight else before(name, "_packed")

    def matrix(self, module: Module) -> Matrix:
        """By the first scheme that its tensors fit, among those that may target it."""
        groups, errors = (self.config_groups or {}).values(), []
        named = [group.weights for group in groups if group.weights and group.names(module.name)]
        for scheme in named or [group.weights for group in groups if group.weights]:
            try:
                return scheme.matrix(module)
            except ConfigError as error:
                errors.append(error)
        unnamed = f"{module.name} is quantized, but no entry of config_groups says how"
        raise errors[0] if errors else ConfigError(unnamed)


def _mxfp4(module: Module) -> Matrix:
    rows, blocks = module.require("_scale", EXPONENTS, (-1, -1))
    module.require("_packed", [torch.uint8], (rows, blocks * BLOCK // 2))
    return Matrix(
        (rows, blocks * BLOCK), lambda read: unpack_mxfp4(read("_packed"), read("_scale"))
    )
