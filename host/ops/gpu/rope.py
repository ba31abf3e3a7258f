"""Head norms, RoPE and the cache write, in one kernel.

A block of the cache is [layer, key heads and then value heads, BLOCK_TOKENS, head_dim].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hookspecs.ops import BLOCK_TOKENS, AttentionLayer, PagedBatch
from host.ops.gpu.common import SCAN

TILE = 2048
"""Elements that one program takes: a run of heads, which may go on into the next row."""


@triton.jit(do_not_specialize=["rows", "sequences"])
def rope_kernel(
    queries, qkv, cache, chunks, block_ids, angles, q_norm, k_norm, v_norm,
    rows, sequences, row_stride, block_stride, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, TURNED: tl.constexpr,
    BLOCK: tl.constexpr, ITEMS: tl.constexpr, COLUMNS: tl.constexpr, BY_ROW: tl.constexpr,
):  # fmt: skip
    item = tl.program_id(0) * ITEMS + tl.arange(0, ITEMS)
    row, head = item // (HEADS + 2 * KV_HEADS), item % (HEADS + 2 * KV_HEADS)
    live = row < rows
    chunk = row
    if rows != sequences:
        chunk = tl.full([ITEMS], -1, tl.int32)
        for first in range(0, sequences, SCAN):
            others = first + tl.arange(0, SCAN)
            begins = tl.load(chunks + 4 * others, others < sequences, rows)
            chunk += tl.sum((begins[None, :] <= row[:, None]).to(tl.int32), 1)
    entry = chunks + 4 * chunk
    position = tl.load(entry + 2, live, 0) + row - tl.load(entry, live, 0)
    block = tl.load(block_ids + tl.load(entry + 3, live, 0) + position // BLOCK, live, 0)

    row, head, position = row.to(tl.int64)[:, None], head[:, None], position[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = live[:, None] & (column < DIM)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    source = qkv + row * row_stride + head * DIM
    values = tl.load(source + column, inside, 0).to(tl.float32)
    shrink = tl.rsqrt(tl.sum(values * values, 1)[:, None] / DIM + eps)
    if v_norm is not None:
        normed = values * shrink * tl.load(v_norm + column, column < DIM, 0)
        values = tl.where(is_value, normed, values)
    if q_norm is not None:
        normed = values * shrink * _either(is_query, q_norm, k_norm, column, column < DIM)
        values = tl.where(is_value, values, normed)

    if angles is not None:
        half: tl.constexpr = TURNED // 2
        turns = inside & (column < TURNED) & ~is_value
        pair, partner = column % half, (column + half) % TURNED
        others = tl.load(source + partner, turns, 0).to(tl.float32)
        if q_norm is not None:
            others *= shrink * _either(is_query, q_norm, k_norm, partner, column < TURNED)
        cosines = angles + (row if BY_ROW else position.to(tl.int64)) * TURNED + pair
        crossed = tl.where(column < half, -others, others) * tl.load(cosines + half, turns, 0)
        values = tl.where(turns, values * tl.load(cosines, turns, 0) + crossed, values)

    values = values.to(cache.dtype.element_ty)
    tl.store(queries + (row * HEADS + head) * DIM + column, values, inside & is_query)
    slot = cache + block.to(tl.int64)[:, None] * block_stride
    slot += ((head - HEADS) * BLOCK + position % BLOCK) * DIM
    tl.store(slot + column, values, inside & ~is_query)


@triton.jit
def _either(is_query, q_norm, k_norm, column, inside):
    return tl.where(
        is_query, tl.load(q_norm + column, inside, 0), tl.load(k_norm + column, inside, 0)
    )


def rotate_and_store(qkv: Tensor, layer: AttentionLayer, batch: PagedBatch, kv: Tensor) -> Tensor:
    """Write keys and values to `kv`, the layer's part of the cache, and return the queries."""
    rows, dim = qkv.shape[0], layer.head_dim
    kv_heads = 0 if layer.shared else kv.shape[1] // 2
    heads = layer.heads + 2 * kv_heads
    assert qkv.shape[1] == heads * dim and kv.shape[3] == dim
    queries = torch.empty(rows, layer.heads * dim, dtype=kv.dtype, device=kv.device)
    norms = *(layer.qk_norms or (None, None)), layer.v_norm
    columns = triton.next_power_of_2(dim)
    items = max(TILE // columns, 1)
    rope_kernel[(triton.cdiv(rows * heads, items),)](
        queries, qkv, kv, batch.chunks, batch.block_ids, layer.rope,
        *[norm and norm.weight for norm in norms],
        rows, batch.chunks.shape[0], qkv.stride(0), kv.stride(0),
        next((float(norm.eps) for norm in norms if norm), 1.0),
        HEADS=layer.heads, KV_HEADS=kv_heads, DIM=dim,
        TURNED=0 if layer.rope is None else layer.rope.shape[1],
        BLOCK=BLOCK_TOKENS, ITEMS=items, COLUMNS=columns, BY_ROW=layer.rope_by_row,
    )  # fmt: skip
    return queries
