"""Picks the positions that sparse attention sees.

One kernel stores the keys, one scores each row's complete groups, and one finds the best of them.
A row that has no more groups than its budget sees them all, and is not scored.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hookspecs.ops import BLOCK_TOKENS, IndexerLayer, PagedBatch
from host.ops.gpu.common import close_product, dot_side, find_chunk, threshold

BLOCK = tl.constexpr(BLOCK_TOKENS)
GROUPS, PICKS, WORDS = tl.constexpr(32), tl.constexpr(1024), tl.constexpr(32)
"""How many a program scores, compares and writes at once."""
MOST_SCORES = 2**26
"""That are held at once. More rows take turns."""


@triton.jit
def _place(chunks, block_ids, sequences, row):
    """A row's position and its block table."""
    entry, at = find_chunk(chunks, sequences, row, 1, 0)
    return tl.load(entry + 2) + at, block_ids + tl.load(entry + 3)


@triton.jit(do_not_specialize=["sequences"])
def store_kernel(
    keys, cache, chunks, block_ids, sequences, stride, block_stride,
    DIM: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0), tl.arange(0, COLUMNS)
    position, table = _place(chunks, block_ids, sequences, row)
    slot = cache + tl.load(table + position // BLOCK).to(tl.int64) * block_stride
    key = tl.load(keys + row.to(tl.int64) * stride + column, column < DIM)
    tl.store(slot + position % BLOCK * DIM + column, key, column < DIM)


@triton.jit
def _turn(values, others, column, partner, norm, angles, live, eps, DIM, TURNED: tl.constexpr):
    """Normalize and rotate heads. `others` are the same heads, read at their `partner` columns."""
    shrink = tl.rsqrt(tl.sum(values * values, 1)[:, None] / DIM + eps)
    values *= shrink * tl.load(norm + column, column < DIM, 0)
    others *= shrink * tl.load(norm + partner, column < DIM, 0)
    cosines, turns = angles + column % (TURNED // 2), live & (column < TURNED)
    sines = tl.load(cosines + TURNED // 2, turns, 0)
    return values * tl.load(cosines, turns, 1) + tl.where(column < partner, -others, others) * sines


@triton.jit(do_not_specialize=["sequences", "first_row", "most_groups"])
def score_kernel(
    scores, queries, cache, chunks, block_ids, angles, q_norm, k_norm,
    sequences, first_row, most_groups, stride, block_stride, budget, eps,
    HEADS: tl.constexpr, DIM: tl.constexpr, TURNED: tl.constexpr, GROUP: tl.constexpr,
    LANES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = first_row + tl.program_id(0)
    position, table = _place(chunks, block_ids, sequences, row)
    complete = (position + 1) // GROUP
    if complete <= budget:
        return
    head, column = tl.arange(0, LANES)[:, None], tl.arange(0, COLUMNS)[None, :]
    partner = tl.where(column < TURNED, (column + TURNED // 2) % TURNED, column)
    source, inside = (
        queries + row.to(tl.int64) * stride + head * DIM,
        (head < HEADS) & (column < DIM),
    )
    own = angles + (position + head * 0).to(tl.int64) * TURNED
    q = _turn(
        tl.load(source + column, inside, 0), tl.load(source + partner, inside, 0), column, partner,
        q_norm, own, head < HEADS, eps, DIM, TURNED,
    )  # fmt: skip
    for first in range(tl.program_id(1) * GROUPS, complete, tl.num_programs(1) * GROUPS):
        group = first + tl.arange(0, GROUPS)
        start, live = group[:, None] * GROUP, (group < complete)[:, None]
        values = tl.zeros([GROUPS, COLUMNS], tl.float32)
        others = values
        for member in range(GROUP):
            block = tl.load(table + (start + member) // BLOCK, live, 0).to(tl.int64)
            slot = cache + block * block_stride + (start + member) % BLOCK * DIM
            values += tl.load(slot + column, live & (column < DIM), 0)
            others += tl.load(slot + partner, live & (column < TURNED), 0)
        k = _turn(
            values / GROUP, others / GROUP, column, partner,
            k_norm, angles + start.to(tl.int64) * TURNED, live, eps, DIM, TURNED,
        )  # fmt: skip
        found = tl.sum(tl.maximum(close_product(q, tl.trans(k)), 0), 0)
        tl.store(scores + tl.program_id(0) * most_groups + group, found, group < complete)


@triton.jit(do_not_specialize=["sequences", "first_row", "most_groups", "words"])
def pick_kernel(
    visible, scores, chunks, block_ids, sequences, first_row, most_groups, words, budget,
    GROUP: tl.constexpr,
):  # fmt: skip
    """It overwrites each score with whether its group is picked."""
    row, own = first_row + tl.program_id(0), scores + tl.program_id(0) * most_groups
    position, _ = _place(chunks, block_ids, sequences, row)
    scored = (position + 1) // GROUP
    scored = tl.where(scored > budget, scored, 0)
    best = 0.0
    for first in range(0, scored, PICKS):
        group = first + tl.arange(0, PICKS)
        best = tl.maximum(best, tl.max(tl.load(own + group, group < scored, 0), 0))
    edge = threshold(own, scored, tl.zeros([], tl.float32), best, budget, best, 0.0, PICKS)
    ties = scored * 0 + budget  # How many of the groups at the edge are picked.
    for first in range(0, scored, PICKS):
        group = first + tl.arange(0, PICKS)
        ties -= tl.sum((tl.load(own + group, group < scored, -1) > edge).to(tl.int32), 0)
    for first in range(0, scored, PICKS):
        group = first + tl.arange(0, PICKS)
        score = tl.load(own + group, group < scored, -1)
        tied = (score == edge).to(tl.int32)
        picked = (score > edge) | ((tied == 1) & (tl.cumsum(tied, 0) <= ties))
        ties -= tl.sum(tied, 0)
        tl.debug_barrier()
        tl.store(own + group, picked.to(tl.float32), group < scored)
    tl.debug_barrier()
    for first in range(0, position // BLOCK + 1, WORDS):
        word, bit = first + tl.arange(0, WORDS), tl.arange(0, BLOCK)[None, :]
        group_of = (word[:, None] * BLOCK + bit) // GROUP
        seen = tl.load(own + group_of, group_of < scored, 1).to(tl.int32)
        tl.store(visible + row.to(tl.int64) * words + word, tl.sum(seen << bit, 1), word < words)


def pick_positions(qk: Tensor, layer: IndexerLayer, batch: PagedBatch, programs: int) -> Tensor:
    """`programs` is how many fill the device."""
    cache, (q_norm, k_norm) = batch.cache[:, layer.index], layer.qk_norms
    rows, dim, tables = len(qk), cache.shape[2], (batch.chunks, batch.block_ids, len(batch.chunks))
    heads, strides = qk.shape[1] // dim - 1, (qk.stride(0), cache.stride(0))
    store_kernel[(rows,)](qk[:, -dim:], cache, *tables, *strides, DIM=dim, COLUMNS=dot_side(dim))

    words = min(len(batch.block_ids), triton.cdiv(len(layer.rope), BLOCK_TOKENS))
    groups = max(words * BLOCK_TOKENS // layer.group, 1)
    visible = torch.empty(rows, words, dtype=torch.int32, device=qk.device)
    scores = qk.new_empty(min(max(MOST_SCORES // groups, 1), rows), groups)
    for first in range(0, rows, len(scores)):
        count = min(len(scores), rows - first)
        splits = max(min(programs // count, groups // GROUPS.value), 1)
        score_kernel[count, splits](
            scores, qk, cache, *tables[:2], layer.rope, q_norm.weight, k_norm.weight,
            tables[2], first, groups, *strides, layer.budget, float(q_norm.eps),
            HEADS=heads, DIM=dim, TURNED=layer.rope.shape[1], GROUP=layer.group,
            LANES=dot_side(heads), COLUMNS=dot_side(dim), num_stages=1,
        )  # fmt: skip
        pick_kernel[(count,)](
            visible, scores, *tables, first, groups, words, layer.budget, GROUP=layer.group
        )
    return visible
