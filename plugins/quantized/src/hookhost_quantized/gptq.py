"""GPTQ, as AutoGPTQ, GPTQModel and auto-round write it.

For K inputs, N outputs and G groups, `qweight` is [K, N] packed along K, `qzeros` is [G, N] packed
along N, `scales` is [G, N], and `g_idx` is [K].
"""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct
from torch import Tensor

from hookhost_quantized.module import Matrix, Module, Read, before
from hookhost_quantized.packing import (
    FLOATS,
    INDICES,
    WORDS,
    shared_zero,
    sorted_by_group,
    unpack_bits,
    words,
)
from hookspecs.checkpoints import QuantizedMatrix, StoredTensor

Bits = Literal[2, 3, 4, 8]
GroupSize = Annotated[int, Meta(ge=-1)]
Layout = Literal["gptq", "gptq_v2"]
ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


class Override(Struct):
    bits: Bits | None = None
    group_size: GroupSize | None = None


class Grouped(Struct):
    """What GPTQ and AWQ have in common."""

    group_size: GroupSize = 128
    dynamic: dict[str, Override | bool] | None = None
    """By patterns of modules' names. A module's shapes tell which of them applied."""

    @property
    def overrides(self) -> list[Override]:
        return [one for one in (self.dynamic or {}).values() if isinstance(one, Override)]

    def prefix(self, name: str, stored: StoredTensor) -> str | None:
        return before(name, "qweight", "qzeros")

    def require_scales(self, module: Module, rows: int, width: int) -> tuple[int, int]:
        """How many groups there are, and their size."""
        sizes = [self.group_size, *(one.group_size for one in self.overrides if one.group_size)]
        sizes = [size if size > 0 else width for size in sizes]
        counts = [math.ceil(width / size) for size in sizes]
        groups, _ = module.require("scales", FLOATS, *((count, rows) for count in counts))
        return groups, sizes[counts.index(groups)]


class Gptq(Grouped):
    bits: Bits = 4
    desc_act: bool = False
    checkpoint_format: Layout | None = None
    format: Layout | None = None  # GPTQModel's name for checkpoint_format.
    is_marlin_format: bool = False
    rotation: str | None = None

    def __post_init__(self) -> None:
        if self.is_marlin_format:
            raise ValueError("the marlin format is not supported; use 'gptq' or 'gptq_v2'")
        if self.rotation:
            raise ValueError(f"a rotation ({self.rotation}) is not supported")

    def matrix(self, module: Module) -> Matrix:
        length, rows = module.require("qweight", WORDS, (-1, -1))
        choices = [self.bits, *(one.bits for one in self.overrides if one.bits)]
        lengths = [words(rows, bits) for bits in choices]
        _, zeros_length = module.require("qzeros", WORDS, *((-1, one) for one in lengths))
        bits = choices[lengths.index(zeros_length)]
        width = length * 32 // bits
        if has_g_idx := self.desc_act or "g_idx" in module:
            [width] = module.require("g_idx", INDICES, (-1,))
            module.require("qweight", WORDS, (words(width, bits), rows))
        groups, group_size = self.require_scales(module, rows, width)
        module.require("qzeros", WORDS, (groups, zeros_length))

        def unpack(read: Read) -> QuantizedMatrix:
            matrix = QuantizedMatrix(
                codes=unpack_bits(read("qweight").T, bits, width),
                bits=bits,
                block_size=group_size,
                scales=read("scales").T,
                zeros=shared_zero(self._zeros(read("qzeros"), bits, rows).T),
            )
            return sorted_by_group(matrix, read("g_idx"), module.name) if has_g_idx else matrix

        return Matrix((rows, width), unpack)

    def _zeros(self, packed: Tensor, bits: int, rows: int) -> Tensor:
        """The first format stores each zero point less one."""
        if (self.checkpoint_format or self.format) == "gptq_v2":
            return unpack_bits(packed, bits, rows)
        if bits == 3:
            return (unpack_bits(packed, bits, rows) + 1) % 8
        # GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour.
        return unpack_bits(packed + ONE_IN_EACH_FIELD[bits], bits, rows)
