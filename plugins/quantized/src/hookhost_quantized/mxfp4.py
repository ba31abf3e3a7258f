"""MXFP4: floats of 4 bits, two to a byte, with a power of two as the scale of every 32."""

import torch
from msgspec import Struct
from torch import Tensor

from hookhost_quantized.module import Matrix, Module, Read, before
from hookhost_quantized.packing import EXPONENTS, as_floats, unpack_bits
from hookspecs.checkpoints import QuantizedMatrix, StoredTensor

BLOCK = 32
DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""The host's tables hold whole numbers, so the values are doubled and the scales halved."""


class Mxfp4(Struct):
    def prefix(self, name: str, stored: StoredTensor) -> str | None:
        return before(name, "_blocks", "_scales")

    def matrix(self, module: Module) -> Matrix:
        rows, blocks, _ = module.require("_blocks", [torch.uint8], (-1, -1, BLOCK // 2))
        module.require("_scales", EXPONENTS, (rows, blocks))

        def unpack(read: Read) -> QuantizedMatrix:
            return unpack_mxfp4(read("_blocks"), read("_scales"))

        return Matrix((rows, blocks * BLOCK), unpack)


def unpack_mxfp4(packed: Tensor, exponents: Tensor) -> QuantizedMatrix:
    codes = unpack_bits(packed, 4, exponents.shape[1] * BLOCK)
    scales = as_floats(exponents) / 2
    return QuantizedMatrix(codes=codes, bits=4, block_size=BLOCK, scales=scales, table=DOUBLED)
