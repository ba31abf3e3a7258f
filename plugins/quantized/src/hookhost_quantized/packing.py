"""What the formats share: packed codes, zero points, scales and act-order."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from hookspecs import ConfigError
from hookspecs.checkpoints import QuantizedMatrix

FP8 = torch.float8_e4m3fn
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
"""Scales that are 2 ** (byte - 127)."""
INDICES = (torch.int32, torch.int64)
WORDS = (torch.int32,)


def words(count: int, bits: int) -> int:
    """How many int32 hold so many codes."""
    return math.ceil(count * bits / 32)


def unpack_bits(packed: Tensor, bits: int, count: int) -> Tensor:
    """uint8 [rows, count], where each row of `packed` is a stream of codes, lowest bit first."""
    data = packed.contiguous().view(-1).view(torch.uint8).view(len(packed), -1)
    if bits == 8:
        return data[:, :count]
    if bits == 4:  # Spreading each byte over two is several times faster than strided writes.
        pairs = data.to(torch.int16)
        pairs |= pairs << 4
        return pairs.bitwise_and_(0x0F0F).view(torch.uint8)[:, :count]
    runs = functional.pad(data, (0, -data.shape[1] % bits)).unflatten(1, (-1, bits))
    codes = torch.empty(*runs.shape[:2], 8, dtype=torch.uint8)  # Eight codes fill `bits` bytes.
    for i in range(8):
        byte, shift = divmod(i * bits, 8)
        codes[..., i] = runs[..., byte] >> shift
        if shift + bits > 8:
            codes[..., i] |= runs[..., byte + 1] << (8 - shift)
    return codes.bitwise_and_(2**bits - 1).flatten(1)[:, :count]


def shared_zero(zeros: Tensor) -> int | Tensor:
    """One number where all are equal, which takes no memory and a faster kernel."""
    low, high = map(int, zeros.aminmax())
    return low if low == high else zeros


def as_floats(scales: Tensor) -> Tensor:
    """bfloat16 holds every power of two that an exponent stands for."""
    return scales.view(torch.float8_e8m0fnu).bfloat16() if scales.dtype in EXPONENTS else scales


def by_row(grid: Tensor, rows: int, block_rows: int) -> Tensor:
    """[rows, blocks], from one value for each tile of `block_rows` rows."""
    return grid.reshape(math.ceil(rows / block_rows), -1).repeat_interleave(block_rows, 0)[:rows]


def sorted_by_group(matrix: QuantizedMatrix, g_idx: Tensor, module: str) -> QuantizedMatrix:
    """Act-order scatters each group over the inputs, and `g_idx` tells each input's group."""
    in_order = torch.arange(len(g_idx), dtype=g_idx.dtype) // matrix.block_size
    if g_idx.equal(in_order):
        return matrix
    groups, columns = g_idx.sort(stable=True)
    if not groups.equal(in_order):
        raise ConfigError(f"the g_idx of {module} does not make groups of {matrix.block_size}")
    codes = matrix.codes.view(torch.uint8).gather(1, columns.expand(matrix.codes.shape))
    return replace(matrix, codes=codes.view(matrix.codes.dtype), columns=columns.int())
