"""FP8 with a scale for each block, each row or the whole matrix.

Despite its name, `weight_scale_inv` multiplies the weights, just as `weight_scale` does.
"""

import math
from typing import Annotated, Literal

import torch
from msgspec import Meta, Struct

from hookhost_quantized.module import Matrix, Module, Read, Shape, before
from hookhost_quantized.packing import EXPONENTS, FLOATS, FP8, as_floats, by_row
from hookspecs.checkpoints import QuantizedMatrix, StoredTensor

Size = Annotated[int, Meta(ge=1)]


class Fp8(Struct):
    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: tuple[Size, Size] | None = None

    def prefix(self, name: str, stored: StoredTensor) -> str | None:
        if stored.dtype in (FP8, torch.float8_e5m2):
            return name
        return before(name, "_scale_inv")

    def matrix(self, module: Module) -> Matrix:
        rows, width = module.require("", [FP8], (-1, -1))
        tiles: dict[Shape, tuple[int, int]] = {}
        """For each shape that the scales may have, the size of the tile that one covers."""
        if block := self.weight_block_size:
            tiles[math.ceil(rows / block[0]), math.ceil(width / block[1])] = block
        else:
            tiles |= dict.fromkeys([(), (1,), (1, 1)], (rows, width))
            tiles |= dict.fromkeys([(rows,), (rows, 1)], (1, width))
        if len(module.projections) == 2 and (not block or rows <= block[0]):
            # Fused experts keep a row of scales for each half, however small they are.
            across = block[1] if block else width
            tiles[2, math.ceil(width / across)] = math.ceil(rows / 2), across
        scale = next((one for one in ("_scale_inv", "_scale") if one in module), None)
        scale = scale or ("_scale_inv" if block else "_scale")
        block_rows, block_size = tiles[module.require(scale, FLOATS + EXPONENTS, *tiles)]

        def unpack(read: Read) -> QuantizedMatrix:
            scales = by_row(as_floats(read(scale)), rows, block_rows)
            return QuantizedMatrix(codes=read(""), bits=8, block_size=block_size, scales=scales)

        return Matrix((rows, width), unpack)
