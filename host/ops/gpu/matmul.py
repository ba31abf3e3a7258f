"""Matmuls that cuBLAS lacks: of quantized matrices, of grouped experts, and batch-invariant ones.

A program computes a tile of the transposed result. The weights are then the tensor cores' left
side, so one row and thousands use the same instruction, and sum their inputs in the same order.
Only splitting the inputs among programs, which fills the GPU for a few rows, changes that order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from host.ops.gpu.common import product
from host.ops.gpu.matrices import STEP, Matrix

HALF = tl.constexpr(STEP // 2)
MANTISSA = tl.constexpr(0x4B000000)
"""The float 2 ** 23, whose last bits count ones. Setting them is faster than a conversion."""
MOST_SPLITS, FEWEST_STEPS = 8, 4
UNPACKED_ROWS = 32


@triton.jit
def _terms(terms, expert, output, at, OUTPUTS: tl.constexpr, FORM: tl.constexpr):
    """The zero, scale and offset of the codes from `at` on, each [outputs, 1]."""
    scales, offsets, zeros, group_scales, group_offsets = terms
    blocks: tl.constexpr = (FORM.width + FORM.block - 1) // FORM.block
    of_block = (expert * blocks + at // FORM.block) * OUTPUTS + output
    of_group = (expert * (FORM.width // FORM.group) + at // FORM.group) * OUTPUTS + output
    scale = tl.load(scales + of_block).to(tl.float32)
    offset = tl.zeros(scale.shape, tl.float32)
    zero = offset + (2**23 + FORM.zero)
    if zeros is not None:
        zero += tl.load(zeros + of_block).to(tl.uint8).to(tl.float32)
    if offsets is not None:
        offset = tl.load(offsets + of_block).to(tl.float32)
    if group_scales is not None:
        scale *= tl.load(group_scales + of_group).to(tl.float32)
    if group_offsets is not None:
        offset *= tl.load(group_offsets + of_group).to(tl.float32)
    return zero[:, None], scale[:, None], offset[:, None]


@triton.jit
def _decode(codes, terms, expert, output, at, OUTPUTS: tl.constexpr, FORM: tl.constexpr):
    """float32 [outputs, HALF]: the weights of half a step."""
    zero, scale, offset = _terms(terms, expert, output, at, OUTPUTS, FORM)
    for group in tl.static_range(1, HALF // FORM.group):
        later = tl.arange(0, HALF)[None, :] >= group * FORM.group
        own = _terms(terms, expert, output, at + group * FORM.group, OUTPUTS, FORM)
        zero = tl.where(later, own[0], zero)
        scale, offset = tl.where(later, own[1], scale), tl.where(later, own[2], offset)
    if FORM.fp8:  # Its bits, moved, are a float16 that is 256 times too small. sm_80 has no FP8.
        bits = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).to(tl.uint16)
        weights = bits.to(tl.float16, bitcast=True).to(tl.float32) * (scale * 256)
    else:
        if FORM.table:
            word = tl.full(codes.shape, FORM.table % 2**32, tl.uint32)
            for index in tl.static_range(1, 4):
                part = tl.full(codes.shape, (FORM.table >> 32 * index) % 2**32, tl.uint32)
                word = tl.where(codes >= 4 * index, part, word)
            codes = word >> (codes & 3) * 8 & 0xFF
        weights = ((codes | MANTISSA).to(tl.float32, bitcast=True) - zero) * scale + offset
    return weights


@triton.jit
def _step(values, terms, expert, output, at, OUTPUTS: tl.constexpr, FORM: tl.constexpr):
    """Both halves of the step that begins at code `at`."""
    row, column = expert * OUTPUTS + output[:, None], tl.arange(0, HALF)[None, :]
    if FORM.nibbles:
        both = tl.load(values + row * (FORM.width // 2) + tl.multiple_of(at // 2, HALF) + column)
        low, high = both.to(tl.uint32) & 15, both.to(tl.uint32) >> 4
    else:
        low = tl.load(values + row * FORM.width + at + column).to(tl.uint32)
        high = tl.load(values + row * FORM.width + at + HALF + column).to(tl.uint32)
    first = _decode(low, terms, expert, output, at, OUTPUTS, FORM)
    return first, _decode(high, terms, expert, output, at + HALF, OUTPUTS, FORM)


@triton.jit
def _inputs(order, expert, at, INPUTS: tl.constexpr, FORM: tl.constexpr):
    """The input that each weight of half a step multiplies, and whether there is one."""
    index = at + tl.arange(0, HALF)
    if order is not None:
        index = tl.load(order + expert * FORM.width + index)
        real = index >= 0
    else:
        real = index < INPUTS
    return index, real


@triton.jit(do_not_specialize=["rows"])
def matmul_kernel(
    out, x, values, terms, order, pairs, spans, rows,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, STRIDE: tl.constexpr, FORM: tl.constexpr,
    EXPERTS: tl.constexpr, PAIRS_A_ROW: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    across: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    lane, program = tl.arange(0, ROWS), tl.program_id(0)
    if pairs is None:  # Neighbouring programs share their weights in the L2 cache.
        tile, strip = program % tl.cdiv(rows, ROWS), program // tl.cdiv(rows, ROWS)
        expert, row = (tile * 0).to(tl.int64), tile * ROWS + lane
        live = row < rows
    else:  # Here they share their inputs too, since one expert's weights fit that cache.
        tile, strip = program // across, program % across
        tiles = tl.cdiv(tl.load(spans + EXPERTS + tl.arange(0, EXPERTS)), ROWS)
        passed = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(passed.to(tl.int32), 0).to(tl.int64)
        if expert == EXPERTS:
            return
        place = (tile - tl.sum(tl.where(passed, tiles, 0), 0)) * ROWS + lane
        live = place < tl.load(spans + EXPERTS + expert)
        row = tl.load(pairs + tl.load(spans + expert) + place, live, 0)
    row, live = row.to(tl.int64)[None, :], live[None, :]
    output = strip * COLUMNS + tl.arange(0, COLUMNS)
    read = output if OUTPUTS % COLUMNS == 0 else output % OUTPUTS
    source = x + row // PAIRS_A_ROW * INPUTS

    width: tl.constexpr = INPUTS if FORM is None else FORM.width
    share = tl.cdiv(width, 2 * HALF * tl.num_programs(1)) * 2 * HALF
    begin = tl.program_id(1) * share
    end = tl.minimum(begin + share, width)
    sums = tl.zeros([COLUMNS, ROWS], tl.float32)
    if FORM is None:
        for at in range(begin, end, HALF):
            index, real = _inputs(None, expert, at, INPUTS, FORM)
            where = values + (expert * OUTPUTS + read[:, None]) * INPUTS + index[None, :]
            inputs = tl.load(source + index[:, None], live & real[:, None], 0)
            sums = product(tl.load(where, real[None, :], 0), inputs, sums)
    else:
        for at in tl.range(begin, end, 2 * HALF, num_stages=3):
            halves = _step(values, terms, expert, read, at, OUTPUTS, FORM)
            for half in tl.static_range(2):
                index, real = _inputs(order, expert, at + half * HALF, INPUTS, FORM)
                inputs = tl.load(source + index[:, None], live & real[:, None], 0)
                sums = product(halves[half].to(inputs.dtype), inputs, sums)
    target = out + (tl.program_id(1) * rows + row) * STRIDE + output[:, None]
    tl.store(target, sums.to(out.dtype.element_ty), live & (output < OUTPUTS)[:, None])


@triton.jit(do_not_specialize=["rows"])
def unpack_kernel(
    out, ids, values, terms, order, rows,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, FORM: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    steps: tl.constexpr = FORM.width // (2 * HALF)
    row = tl.program_id(0) // steps * ROWS + tl.arange(0, ROWS)
    at, expert = tl.program_id(0) % steps * 2 * HALF, (rows * 0).to(tl.int64)
    output = row % OUTPUTS if ids is None else tl.load(ids + row, row < rows, 0)
    halves = _step(values, terms, expert, output, at, OUTPUTS, FORM)
    for half in tl.static_range(2):
        index, real = _inputs(order, expert, at + half * HALF, INPUTS, FORM)
        target = out + row.to(tl.int64)[:, None] * INPUTS + index[None, :]
        tl.store(
            target, halves[half].to(out.dtype.element_ty), (row < rows)[:, None] & real[None, :]
        )


class Groups(NamedTuple):
    """Pairs of a token and one of its experts, sorted by expert."""

    pairs: Tensor
    spans: Tensor
    """[2, experts rounded up to a power of two]: where each one's pairs begin, and how many."""


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


def _tiling(matrix: Matrix, rows: int) -> Tiling:
    """Each fits the 99 KiB of shared memory that the smallest GPUs have."""
    if matrix.dtype == torch.float32:  # Its products do not run on the tensor cores.
        return Tiling(16, 64, 4, 2)
    if rows <= 16:
        return Tiling(16, 64, 4, 6)
    if matrix.form or rows <= (256 if len(matrix.values) == 1 else 64):
        return Tiling(64, 64, 4, 4)
    return Tiling(128, 128, 8, 3)


def splits_for(matrix: Matrix, rows: int, programs: int) -> int:
    """Into how many parts to cut the inputs, for about that many programs."""
    tiling = _tiling(matrix, rows)
    tiles = -(-rows // tiling.rows) * -(-matrix.values.shape[1] // tiling.columns)
    return max(min(programs // tiles, matrix.inputs // (FEWEST_STEPS * STEP), MOST_SPLITS), 1)


def multiply(out: Tensor, x: Tensor, matrix: Matrix, groups: Groups | None = None) -> None:
    """Fill a slice of [splits, rows, outputs]. With `groups`, its rows are pairs.

    `x` then has a row for each pair, or one for each token.
    """
    splits, rows, outputs = out.shape
    experts = len(matrix.values)
    # An expert gets its share of the pairs only on average.
    tiling = _tiling(matrix, 2 * rows // experts if groups else rows)
    tiles = min(rows, rows // tiling.rows + experts) if groups else -(-rows // tiling.rows)
    matmul_kernel[tiles * -(-outputs // tiling.columns), splits](
        out, x.to(matrix.dtype).contiguous(), matrix.values, matrix.terms, matrix.order,
        *(groups or (None, None)), rows,
        INPUTS=matrix.inputs, OUTPUTS=outputs, STRIDE=out.stride(1), FORM=matrix.form,
        EXPERTS=groups.spans.shape[1] if groups else 1, PAIRS_A_ROW=rows // len(x),
        ROWS=tiling.rows, COLUMNS=tiling.columns, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip


def unpack(matrix: Matrix, ids: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Some of the first matrix's rows, or all."""
    values = matrix.values[0]
    if not matrix.form:
        return (values if ids is None else values.index_select(0, ids)).to(dtype)
    rows = len(values if ids is None else ids)
    out = torch.empty(rows, matrix.inputs, dtype=dtype, device=values.device)
    unpack_kernel[(-(-rows // UNPACKED_ROWS) * (matrix.form.width // STEP),)](
        out, ids, values, matrix.terms, matrix.order, rows,
        INPUTS=matrix.inputs, OUTPUTS=len(values), FORM=matrix.form, ROWS=UNPACKED_ROWS,
    )  # fmt: skip
    return out
