"""Kernels for a residual of several streams, which lie side by side in a row."""

import triton
import triton.language as tl
from torch import Tensor

from host.ops.gpu.rows import tiled


@triton.jit(do_not_specialize=["rows"])
def blend_kernel(
    out, streams, gates, rows,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for stream in tl.static_range(COUNT):
        at = (row * COUNT + stream) * WIDTH + column
        total += tl.load(streams + at, inside, 0) * tl.sigmoid(tl.load(gates + at, inside, 0))
    tl.store(out + row * WIDTH + column, total / COUNT, inside)


@triton.jit(do_not_specialize=["rows"])
def add_kernel(
    streams, update, gates, rows, stride,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    added = tl.load(update + row * WIDTH + column, inside, 0)
    for stream in tl.static_range(COUNT):
        weight = 2 * tl.sigmoid(tl.load(gates + row * stride + stream, row < rows, 0) / COUNT)
        at = streams + (row * COUNT + stream) * WIDTH + column
        tl.store(at, tl.load(at, inside, 0) + weight * added, inside)


@triton.jit
def match_kernel(out, streams, keys, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    part, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    at, inside = part * WIDTH + column, column < WIDTH
    match = (
        tl.sum(tl.load(streams + at, inside, 0) * tl.load(keys + at, inside, 0), 0) * WIDTH**-0.5
    )
    root = tl.sqrt(tl.maximum(tl.abs(match), 1e-6))
    tl.store(out + part, tl.sigmoid(tl.where(match > 0, root, tl.where(match < 0, -root, 0))))


def blend(streams: Tensor, gates: Tensor, count: int) -> Tensor:
    grid, sizes = tiled(out := streams.new_empty(len(streams), streams.shape[1] // count))
    blend_kernel[grid](out, streams, gates, len(out), COUNT=count, **sizes)
    return out


def add(streams: Tensor, update: Tensor, gates: Tensor) -> None:
    grid, sizes = tiled(update)
    count, stride = gates.shape[1], gates.stride(0)
    add_kernel[grid](streams, update, gates, len(update), stride, COUNT=count, **sizes)


def match(streams: Tensor, keys: Tensor, count: int) -> Tensor:
    out, width = streams.new_empty(len(streams), count), streams.shape[1] // count
    match_kernel[(out.numel(),)](out, streams, keys, width, triton.next_power_of_2(width))
    return out
