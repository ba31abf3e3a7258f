"""Attention in which every token of a sequence sees all of it, without a cache.

A program takes one head, and a tile of queries from one sequence. Tiles of keys begin at fixed
positions, so the results are batch-invariant.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from host.ops.gpu.attention import FLOOR, LOG2_E
from host.ops.gpu.common import SMALLEST_DOT, dot_side, find_chunk, product

TILE_ELEMENTS = 4096


@triton.jit(do_not_specialize=["sequences"])
def encoder_attention_kernel(
    out, qkv, chunks, bias, sequences, stride, distances, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    entry, number = find_chunk(chunks, sequences, tl.program_id(0), TOKENS, 1)
    first, length, head = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.program_id(1)
    if number * TOKENS >= length:
        return
    query, column = number * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, COLUMNS)[None, :]
    own, inside = qkv + first * stride + head * DIM + column, (query < length) & (column < DIM)
    dtype = out.dtype.element_ty
    q = tl.load(own + query * stride, inside, 0).to(dtype)

    top, total = tl.full([TOKENS], FLOOR, tl.float32), tl.zeros([TOKENS], tl.float32)
    mixed = tl.zeros([TOKENS, COLUMNS], tl.float32)
    for at in range(0, length, TOKENS):
        key = at + tl.arange(0, TOKENS)
        keys = own + key[:, None] * stride + HEADS * DIM
        stored, seen = (key[:, None] < length) & (column < DIM), key[None, :] < length
        k = tl.load(keys, stored, 0).to(dtype)
        scores = product(q, tl.trans(k), tl.zeros([TOKENS, TOKENS], tl.float32)) * scale
        if bias is not None:
            middle = bias + head * distances + distances // 2
            scores += tl.load(middle + key[None, :] - query, seen & (query < length), 0)
        scores = tl.where(seen, scores * LOG2_E, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        odds, fade = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        top, total = higher, total * fade + tl.sum(odds, 1)
        v = tl.load(keys + HEADS * DIM, stored, 0).to(dtype)
        mixed = product(odds.to(dtype), v, mixed * fade[:, None])
    place = out + ((first + query) * HEADS + head) * DIM + column
    tl.store(place, (mixed / total[:, None]).to(dtype), inside)


def attend(
    qkv: Tensor, heads: int, chunks: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Its products and its result have `dtype`."""
    rows, sequences, dim = qkv.shape[0], chunks.shape[0], qkv.shape[1] // (3 * heads)
    columns = dot_side(dim)
    # Products of float32 do not run on the tensor cores.
    most = SMALLEST_DOT if dtype == torch.float32 else 64
    tokens = max(min(TILE_ELEMENTS // columns, most), SMALLEST_DOT)
    out = torch.empty(rows, heads * dim, dtype=dtype, device=qkv.device)
    encoder_attention_kernel[rows // tokens + sequences, heads](
        out, qkv, chunks, bias, sequences, qkv.stride(0), 0 if bias is None else bias.shape[1],
        dim**-0.5, HEADS=heads, DIM=dim, TOKENS=tokens, COLUMNS=columns, num_stages=2,
    )  # fmt: skip
    return out
