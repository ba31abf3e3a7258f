"""The causal convolution of recurrent layers. A program takes a band of one row's channels.

Inputs from before a chunk come from the tail in its state. Several rows read that, so a longer
chunk's new tail is written by a second kernel.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hookspecs.ops import Convolution, PagedBatch
from host.ops.gpu.common import find_chunk
from host.ops.gpu.rows import activated

BAND = 1024


@triton.jit
def _inputs(
    x, stride, tail, entry, at, channel, inside, CHANNELS: tl.constexpr, TAIL: tl.constexpr
):
    """Those at row `at` of the chunk, which is negative for the tail."""
    new = tl.load(x + (tl.load(entry) + at).to(tl.int64) * stride + channel, inside & (at >= 0), 0)
    known = inside & (at < 0) & (tl.load(entry + 2) + at >= 0)
    return new + tl.load(tail + (TAIL + at) * CHANNELS + channel, known, 0)


@triton.jit
def _remember(target, x, stride, tail, entry, end, channel, CHANNELS, TAIL, PLACES: tl.constexpr):
    """Write the tail as it is after `end` rows. `target` may be the old tail."""
    place, channel = tl.arange(0, PLACES)[:, None], channel[None, :]
    inside = (place < TAIL) & (channel < CHANNELS)
    kept = _inputs(x, stride, tail, entry, end - TAIL + place, channel, inside, CHANNELS, TAIL)
    tl.debug_barrier()
    tl.store(target + place * CHANNELS + channel, kept, inside)


@triton.jit(do_not_specialize=["sequences"])
def convolution_kernel(
    out, x, weight, cache, chunks, block_ids, saves, sequences, stride, block_stride,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, TAIL: tl.constexpr,
    PLACES: tl.constexpr, BAND: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    row, channel = tl.program_id(0), tl.program_id(1) * BAND + tl.arange(0, BAND)
    entry, at = find_chunk(chunks, sequences, row, 1, 0)
    tail = cache + tl.load(block_ids + tl.load(entry + 3)).to(tl.int64) * block_stride
    inside = channel < CHANNELS
    total = tl.zeros([BAND], tl.float32)
    for tap in tl.static_range(TAPS):
        back = TAIL - tap * (TAIL // max(TAPS - 1, 1))
        earlier = tl.full([BAND], -back, tl.int32) + at
        inputs = _inputs(x, stride, tail, entry, earlier, channel, inside, CHANNELS, TAIL)
        total = tl.fma(inputs, tl.load(weight + tap * CHANNELS + channel, inside, 0), total)
    if SILU:
        total = activated(total, "silu")
    tl.store(out + row.to(tl.int64) * CHANNELS + channel, total, inside)
    if saves is not None:  # noqa: SIM102
        if tl.load(saves + row) >= 0:
            saved = cache + tl.load(saves + row).to(tl.int64) * block_stride
            _remember(saved, x, stride, tail, entry, at + 1, channel, CHANNELS, TAIL, PLACES)
    if tl.load(entry + 1) == 1:
        _remember(tail, x, stride, tail, entry, 1, channel, CHANNELS, TAIL, PLACES)


@triton.jit
def tail_kernel(
    x, cache, chunks, block_ids, stride, block_stride,
    CHANNELS: tl.constexpr, TAIL: tl.constexpr, PLACES: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    entry, channel = chunks + 4 * tl.program_id(0), tl.program_id(1) * BAND + tl.arange(0, BAND)
    rows = tl.load(entry + 1)
    if rows > 1:
        tail = cache + tl.load(block_ids + tl.load(entry + 3)).to(tl.int64) * block_stride
        _remember(tail, x, stride, tail, entry, rows, channel, CHANNELS, TAIL, PLACES)


def convolve(x: Tensor, layer: Convolution, batch: PagedBatch) -> Tensor:
    (taps, channels), sequences = layer.weight.shape, len(batch.chunks)
    tail, band = (taps - 1) * layer.dilation, min(triton.next_power_of_2(channels), BAND)
    sizes = {"CHANNELS": channels, "TAIL": tail, "PLACES": 1 << max(tail - 1, 0).bit_length()}
    state = batch.cache[:, layer.offset :], batch.chunks, batch.block_ids
    strides, bands = (x.stride(0), batch.cache.stride(0)), triton.cdiv(channels, band)
    out = torch.empty(x.shape, device=x.device)
    convolution_kernel[len(x), bands](
        out,
        x,
        layer.weight,
        *state,
        batch.saves,
        sequences,
        *strides,
        TAPS=taps,
        SILU=layer.silu,
        BAND=band,
        **sizes,
    )
    if len(x) != sequences:
        tail_kernel[sequences, bands](x, *state, *strides, BAND=band, **sizes)
    return out
