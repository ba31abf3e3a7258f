"""Each row's product with the two factors of its own variant.

A program takes a tile of neighbouring rows, and each of the variants among them in turn. The grid
depends only on the number of rows, as a graph needs, and a row's sums only on its own variant.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from host.ops.gpu.common import SMALLEST_DOT, close_product
from host.ops.low_rank import FactorTable

ROWS = tl.constexpr(SMALLEST_DOT)
RANKS = tl.constexpr(SMALLEST_DOT)
"""Of a factor's, in one product."""
COLUMNS = tl.constexpr(128)


@triton.jit
def _entry(table, slot, part, HALF: tl.constexpr, PARTS: tl.constexpr):
    """The factors, their rank, and where their outputs start and stop."""
    entry = table + (slot * PARTS + part) * 4
    address = tl.load(entry).to(tl.pointer_type(tl.float16 if HALF else tl.float32))
    return address, tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)


@triton.jit(do_not_specialize=["rows", "ranks"])
def shrink_kernel(
    middle, x, slots, table, rows, ranks,
    INPUTS: tl.constexpr, PARTS: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    part, along = tl.program_id(1) % PARTS, tl.program_id(1) // PARTS * RANKS + tl.arange(0, RANKS)
    left = tl.load(slots + row, row < rows, 0)
    # The results are narrow, so a tile's variants are shared out too.
    left = tl.where(left % tl.num_programs(2) == tl.program_id(2), left, 0)
    slot = tl.max(left, 0)
    while slot > 0:
        a, rank, _, _ = _entry(table, slot, part, HALF, PARTS)
        own, real = (left == slot)[:, None], (along < rank)[None, :]
        sums = tl.zeros([ROWS, RANKS], tl.float32)
        for first in range(0, INPUTS, COLUMNS):
            at = first + tl.arange(0, COLUMNS)
            inputs = tl.load(
                x + row[:, None] * INPUTS + at[None, :], own & (at < INPUTS)[None, :], 0
            )
            weights = tl.load(
                a + along[None, :] * INPUTS + at[:, None], real & (at < INPUTS)[:, None], 0
            )
            sums += close_product(inputs.to(tl.float32), weights.to(tl.float32))
        tl.store(middle + (row[:, None] * PARTS + part) * ranks + along[None, :], sums, own & real)
        left = tl.where(left == slot, 0, left)
        slot = tl.max(left, 0)


@triton.jit(do_not_specialize=["rows", "ranks"])
def expand_kernel(
    out, middle, slots, table, rows, ranks,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, PARTS: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    part, column = tl.program_id(1), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    _, _, start, stop = _entry(table, 0, part, HALF, PARTS)
    inside = column < stop - start
    left = tl.load(slots + row, row < rows, 0)
    slot = tl.max(left, 0)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    while slot > 0:
        a, rank, _start, _stop = _entry(table, slot, part, HALF, PARTS)
        own = (left == slot)[:, None]
        for first in range(0, rank, RANKS):
            along = first + tl.arange(0, RANKS)
            source = middle + (row[:, None] * PARTS + part) * ranks + along[None, :]
            inputs = tl.load(source, own & (along < rank)[None, :], 0)
            b = a + rank * INPUTS + column * rank + along[:, None]
            weights = tl.load(b, inside & (along < rank)[:, None], 0)
            sums += close_product(inputs, weights.to(tl.float32))
        left = tl.where(left == slot, 0, left)
        slot = tl.max(left, 0)
    tl.store(out + row[:, None] * OUTPUTS + start + column, sums, (row < rows)[:, None] & inside)


def multiply_factors(x: Tensor, table: FactorTable, slots: Tensor) -> Tensor:
    (rows, inputs), parts, ranks = x.shape, len(table.parts), table.most_rank
    middle = torch.empty(rows, parts, ranks, device=x.device)
    out = torch.empty(rows, sum(table.parts), device=x.device)
    tiles, arguments = triton.cdiv(rows, ROWS.value), (slots, table.entries, rows, ranks)
    sizes = {"INPUTS": inputs, "PARTS": parts, "HALF": table.dtype == torch.float16}
    shares = min(len(table.entries) - 1, rows, ROWS.value)
    shrink_kernel[tiles, parts * triton.cdiv(ranks, RANKS.value), shares](
        middle, x.contiguous(), *arguments, **sizes
    )
    expand_kernel[tiles, parts, triton.cdiv(max(table.parts), COLUMNS.value)](
        out, middle, *arguments, OUTPUTS=out.shape[1], **sizes
    )
    return out
