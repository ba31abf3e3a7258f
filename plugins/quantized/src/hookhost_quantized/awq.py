"""AWQ's gemm layout.

For K inputs, N outputs and G groups, `qweight` is [K, N] and `qzeros` is [G, N], both packed along
N, and `scales` is [G, N].
"""

from typing import Literal

import torch
from torch import Tensor

from hookhost_quantized.gptq import Grouped
from hookhost_quantized.module import Matrix, Module, Read
from hookhost_quantized.packing import WORDS, shared_zero
from hookspecs.checkpoints import QuantizedMatrix

OUTPUTS = (0, 2, 4, 6, 1, 3, 5, 7)
"""Those that a word's nibbles hold, from the lowest."""


class Awq(Grouped):
    bits: Literal[4] = 4
    zero_point: bool = True
    version: str | None = None
    format: str | None = None  # This and the next are newer names for version.
    checkpoint_format: str | None = None
    backend: str | None = None

    def __post_init__(self) -> None:
        backend = self.backend if self.backend == "llm-awq" else None  # Others only pick a kernel.
        for version in filter(None, [self.version, self.format, self.checkpoint_format, backend]):
            if version.lower() != "gemm":
                raise ValueError(f"the AWQ version {version!r} is not supported; use 'gemm'")

    def matrix(self, module: Module) -> Matrix:
        width, length = module.require("qweight", WORDS, (-1, -1))
        groups, group_size = self.require_scales(module, rows := length * 8, width)
        if has_zeros := self.zero_point or "qzeros" in module:
            module.require("qzeros", WORDS, (groups, length))

        def unpack(read: Read) -> QuantizedMatrix:
            return QuantizedMatrix(
                codes=_by_output(read("qweight")),
                bits=4,
                block_size=group_size,
                scales=read("scales").T,
                zeros=shared_zero(_by_output(read("qzeros"))) if has_zeros else 8,
            )

        return Matrix((rows, width), unpack)


def _by_output(packed: Tensor) -> Tensor:
    """uint8 [N, width], from int32 [width, N / 8]. It is transposed while it is still small."""
    data = packed.view(torch.uint8).T.contiguous().unflatten(0, (-1, 4))
    codes = torch.empty(len(data), 8, len(packed), dtype=torch.uint8)
    for nibble, output in enumerate(OUTPUTS):
        codes[:, output] = data[:, nibble // 2] >> nibble % 2 * 4
    return codes.bitwise_and_(15).flatten(0, 1)
