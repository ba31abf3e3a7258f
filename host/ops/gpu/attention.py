"""Paged attention, for prefill and decode alike.

A program takes one KV head, and a tile of queries from one chunk: some neighbouring tokens, each
with all the heads that share that KV head. Where there are too few tiles to fill the GPU, the keys
are split among several programs, and a second kernel merges their results.

The grid depends only on the numbers of rows and chunks, so a captured launch fits any contexts.

Tiles of keys begin at fixed positions, and one that a query cannot see changes none of its sums.
So without splits, and with one tiling for all batches, the results are batch-invariant.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hookspecs.ops import BLOCK_TOKENS, AttentionLayer, PagedBatch
from host.ops.gpu.common import SMALLEST_DOT, dot_side, find_chunk, product

MOST_SPLITS = 32
NO_WINDOW = 2**30
LOG2_E = tl.constexpr(math.log2(math.e))
FLOOR = tl.constexpr(-1e30)
"""The running maximum before any key is seen. With -inf, the subtraction would give NaN."""


@triton.jit(do_not_specialize=["sequences", "splits", "window", "visible_stride"])
def attention_kernel(
    out, pieces, levels, queries, cache, chunks, block_ids, visible, sinks, ahead,
    sequences, splits, window, visible_stride, block_stride, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    TOKENS: tl.constexpr, LANES: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
    DECODE: tl.constexpr,
):  # fmt: skip
    # The last tiles of a prompt see the most keys, so they start first.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    kv_head, split = tl.program_id(0) % KV_HEADS, tl.program_id(1)
    entry = chunks + 4 * tile
    skipped = 0
    if not DECODE:
        entry, number = find_chunk(chunks, sequences, tile, TOKENS, 1)
        skipped = number * TOKENS
    tokens = tl.minimum(tl.load(entry + 1) - skipped, TOKENS)
    if tokens <= 0:
        return
    start = tl.load(entry + 2) + skipped
    table = block_ids + tl.load(entry + 3)

    lane, column = tl.arange(0, LANES), tl.arange(0, COLUMNS)[None, :]
    token = lane // GROUP
    live, position = token < tokens, (start + token)[:, None]
    row = (tl.load(entry) + skipped + token).to(tl.int64)
    head = (row * KV_HEADS + kv_head) * GROUP + lane % GROUP
    inside = live[:, None] & (column < DIM)
    q = tl.load(queries + head[:, None] * DIM + column, inside, 0)

    last_seen, stop = position, start + tokens
    if ahead is not None:
        last_seen = position + tl.load(ahead + row, live, 0)[:, None]
        stop += tl.load(ahead + tl.load(entry) + skipped + tokens - 1)
    oldest = tl.maximum(start + 1 - window, 0) // KEYS * KEYS
    share = tl.cdiv(stop - oldest, splits * KEYS) * KEYS
    begin = oldest + split * share
    end = tl.minimum(begin + share, stop)
    top = tl.full([LANES], FLOOR, tl.float32)
    total = tl.zeros([LANES], tl.float32)
    if sinks is not None:  # The first split begins as if it had seen one key.
        first = (lane * 0 + split) == 0
        top = tl.where(first, tl.load(sinks + kv_head * GROUP + lane % GROUP) * LOG2_E, top)
        total = first.to(tl.float32)
    mixed = tl.zeros([LANES, COLUMNS], tl.float32)
    for at in range(begin, end, KEYS):
        key = at + tl.arange(0, KEYS)
        # The rest of a block, and the blocks that have left the window, may hold even NaN.
        written = (key < end) & (key > start - window)
        block = tl.load(table + key // BLOCK, written, 0).to(tl.int64)
        slot = cache + (block * block_stride + (kv_head * BLOCK + key % BLOCK) * DIM)[:, None]
        stored = written[:, None] & (column < DIM)
        k = tl.load(slot + column, stored, 0)
        scores = product(q, tl.trans(k), tl.zeros([LANES, KEYS], tl.float32))

        seen = (key[None, :] <= last_seen) & (key[None, :] > position - window)
        if visible is not None:
            words = visible + row[:, None] * visible_stride + key[None, :] // BLOCK
            bits = tl.load(words, live[:, None] & written[None, :], 0)
            seen = seen & ((bits >> (key[None, :] % BLOCK)) & 1 != 0)
        scores = tl.where(seen, scores * scale, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        odds, fade = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        top, total = higher, total * fade + tl.sum(odds, 1)
        v = tl.load(slot + KV_HEADS * BLOCK * DIM + column, stored, 0)
        mixed = product(odds.to(v.dtype), v, mixed * fade[:, None])

    total = tl.maximum(total, 1)  # It is less only if no key was seen.
    mixed /= total[:, None]
    if splits == 1:
        tl.store(out + head[:, None] * DIM + column, mixed.to(out.dtype.element_ty), inside)
    else:
        piece = head * splits + split
        tl.store(pieces + piece[:, None] * DIM + column, mixed, inside)
        tl.store(levels + piece, top + tl.log2(total), live)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    out, pieces, levels, splits, DIM: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr
):
    """`levels` holds the log2 of each piece's sum of exponentials."""
    head = tl.program_id(0).to(tl.int64)
    split, column = tl.arange(0, SPLITS), tl.arange(0, COLUMNS)
    piece = head * splits + split
    level = tl.load(levels + piece, split < splits, FLOOR)
    weights = tl.exp2(level - tl.max(level, 0))
    inside = (split < splits)[:, None] & (column < DIM)[None, :]
    values = tl.load(pieces + piece[:, None] * DIM + column[None, :], inside, 0)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + head * DIM + column, merged.to(out.dtype.element_ty), column < DIM)


class Tiling(NamedTuple):
    lanes: int
    """Queries in a tile."""
    keys: int
    warps: int
    stages: int


def _tiling(columns: int, dtype: torch.dtype, decode: bool, sparse: bool) -> Tiling:
    """Wider heads take smaller tiles, to stay within registers and 99 KiB of shared memory."""
    if dtype == torch.float32:  # Its products do not run on the tensor cores.
        return Tiling(SMALLEST_DOT, SMALLEST_DOT, 4, 1)
    keys = max(min(32 if sparse else 64, 8192 // columns), SMALLEST_DOT)
    # Loading the block ids takes half of the stages, so five keep two tiles of KV on their way.
    stages = 5 if columns <= 128 else 3
    if decode:
        return Tiling(SMALLEST_DOT, keys, 4, stages)
    # Four warps take 64 lanes at once, so with eight, half of them would repeat the others' work.
    return Tiling(2 * keys, keys, 4 if 2 * keys == 64 else 8, stages)


def attend(
    queries: Tensor,
    layer: AttentionLayer,
    batch: PagedBatch,
    kv: Tensor,
    visible: Tensor | None,
    programs: int,
    invariant: bool,
) -> Tensor:
    """`kv` is the layer's part of the cache, and `programs` is how many fill the device."""
    rows, sequences, dim = queries.shape[0], batch.chunks.shape[0], layer.head_dim
    kv_heads, decode = kv.shape[1] // 2, rows == sequences and not invariant
    group, columns = layer.heads // kv_heads, dot_side(dim)
    tiling = _tiling(columns, kv.dtype, decode, visible is not None)
    lanes = max(tiling.lanes, triton.next_power_of_2(group))
    tokens = 1 if decode else lanes // group
    tiles = rows if decode else rows // tokens + sequences
    splits = 1 if invariant else max(min(programs // (tiles * kv_heads), MOST_SPLITS), 1)

    out = torch.empty_like(queries)
    count = rows * layer.heads * splits if splits > 1 else 1
    pieces, levels = (torch.empty(count, width, device=kv.device) for width in (dim, 1))
    attention_kernel[tiles * kv_heads, splits](
        out, pieces, levels, queries, kv, batch.chunks, batch.block_ids, visible, layer.sinks,
        batch.ahead, sequences, splits, min(layer.window or NO_WINDOW, NO_WINDOW),
        0 if visible is None else visible.stride(0), kv.stride(0),
        (layer.scale or dim**-0.5) * LOG2_E.value,
        KV_HEADS=kv_heads, GROUP=group, DIM=dim, BLOCK=BLOCK_TOKENS,
        TOKENS=tokens, LANES=lanes, KEYS=tiling.keys, COLUMNS=columns, DECODE=decode,
        num_warps=tiling.warps, num_stages=tiling.stages, enable_fp_fusion=True,
    )  # fmt: skip
    if splits > 1:
        merge_kernel[(rows * layer.heads,)](
            out, pieces, levels, splits, DIM=dim, SPLITS=MOST_SPLITS, COLUMNS=columns
        )
    return out
