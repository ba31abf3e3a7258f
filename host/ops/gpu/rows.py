"""Kernels that treat each row by itself: norms, activations and the ends of matmuls.

They compute in float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hookspecs.ops import Activation, Gate, LayerNorm, Norm

NORM_TILE, ACTIVATION_TILE = 4096, 1024
"""Elements that one program takes. Narrow rows share a program."""


@triton.jit(do_not_specialize=["parts"])
def norm_kernel(
    out, x, weight, scale, parts, eps,
    WIDTH: tl.constexpr, STREAMS: tl.constexpr, ADD: tl.constexpr,
    PARTS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    part = tl.program_id(0).to(tl.int64) * PARTS + tl.arange(0, PARTS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    at, inside = part * WIDTH + column, (part < parts) & (column < WIDTH)
    values = tl.load(x + at, inside, 0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps)
    values *= tl.load(weight + part % STREAMS * WIDTH + column, inside, 0)
    if ADD:
        values += tl.load(out + at, inside, 0)
    if scale is not None:
        values *= tl.load(scale)
    tl.store(out + at, values.to(out.dtype.element_ty), inside)


@triton.jit
def layer_norm_kernel(out, x, weight, bias, eps, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    column = tl.arange(0, COLUMNS)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    values = tl.load(x + at, inside, 0).to(tl.float32)
    values = tl.where(inside, values - tl.sum(values, 0) / WIDTH, 0)
    values *= tl.rsqrt(tl.sum(values * values, 0) / WIDTH + eps)
    values = values * tl.load(weight + column, inside, 0) + tl.load(bias + column, inside, 0)
    tl.store(out + at, values, inside)


@triton.jit
def activated(values, KIND: tl.constexpr):
    if KIND == "silu":
        values *= tl.sigmoid(values)
    elif KIND == "gelu":  # (1 + tanh(y)) / 2 is sigmoid(2y).
        values *= tl.sigmoid(1.5957691216057308 * values * (1 + 0.044715 * values * values))
    elif KIND == "gelu_erf":
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    elif KIND == "tanh":
        values = 2 * tl.sigmoid(2 * values) - 1
    else:
        values = tl.sigmoid(values)
    return values


@triton.jit(do_not_specialize=["rows"])
def activation_kernel(
    out, x, times, rows, x_stride, times_stride, scale,
    WIDTH: tl.constexpr, KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    values = activated(tl.load(x + row * x_stride + column, inside, 0).to(tl.float32) * scale, KIND)
    if times is not None:
        values *= tl.load(times + row * times_stride + column, inside, 0).to(tl.float32)
    tl.store(out + row * WIDTH + column, values.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows", "splits"])
def finish_kernel(
    out, sums, bias, rows, splits,
    WIDTH: tl.constexpr, GATE: tl.constexpr, ADD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    stride: tl.constexpr = WIDTH if GATE is None else 2 * WIDTH
    values = tl.zeros([ROWS, COLUMNS], tl.float32)
    up = values
    for split in tl.range(splits, loop_unroll_factor=4):
        source = sums + (split * rows + row) * stride + column
        values += tl.load(source, inside, 0).to(tl.float32)
        if GATE is not None:
            up += tl.load(source + WIDTH, inside, 0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + column, column < WIDTH, 0)
        if GATE is not None:
            up += tl.load(bias + WIDTH + column, column < WIDTH, 0)
    if GATE is not None:
        values = activated(values, GATE) * up
    if ADD:
        values += tl.load(out + row * WIDTH + column, inside, 0)
    tl.store(out + row * WIDTH + column, values.to(out.dtype.element_ty), inside)


def normalize(
    out: Tensor, x: Tensor, norm: Norm, add: bool = False, scale: Tensor | None = None
) -> Tensor:
    """Fill `out`, or `add` to it."""
    assert out.is_contiguous() and out.shape == x.shape
    width = norm.width
    columns = triton.next_power_of_2(width)
    parts, together = x.numel() // width, max(NORM_TILE // columns, 1)
    norm_kernel[(triton.cdiv(parts, together),)](
        out, x.contiguous(), norm.weight, scale, parts, float(norm.eps),
        WIDTH=width, STREAMS=norm.streams, ADD=add, PARTS=together, COLUMNS=columns, num_warps=8,
    )  # fmt: skip
    return out


def layer_norm(x: Tensor, norm: LayerNorm) -> Tensor:
    out, (rows, width) = torch.empty(x.shape, device=x.device), x.shape
    layer_norm_kernel[(rows,)](
        out, x.contiguous(), norm.weight, norm.bias, float(norm.eps),
        WIDTH=width, COLUMNS=triton.next_power_of_2(width),
    )  # fmt: skip
    return out


def tiled(out: Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid and the constants of a kernel that fills a matrix element by element."""
    rows, width = out.shape
    columns = min(1 << (width - 1).bit_length(), ACTIVATION_TILE)
    together = ACTIVATION_TILE // columns
    grid = -(-rows // together), -(-width // columns)
    return grid, {"WIDTH": width, "ROWS": together, "COLUMNS": columns}


def activate(x: Tensor, kind: Activation, scale: float, times: Tensor | None) -> Tensor:
    grid, sizes = tiled(out := torch.empty(x.shape, device=x.device))
    strides = x.stride(0), 0 if times is None else times.stride(0)
    activation_kernel[grid](out, x, times, len(x), *strides, float(scale), KIND=kind, **sizes)
    return out


def finish(
    out: Tensor, sums: Tensor, bias: Tensor | None, gate: Gate | None, add: bool = False
) -> Tensor:
    """Fill `out` or `add` to it, from a matmul's partial `sums`: [splits, rows, outputs]."""
    grid, sizes = tiled(out)
    finish_kernel[grid](out, sums, bias, len(out), len(sums), GATE=gate, ADD=add, **sizes)
    return out
