"""The gated delta rule. With unit keys k and queries q, each token does this to a head's matrix S:

    S = decay * S;   change = strength * (v - k S);   S += k' change;   out = q S / sqrt(key_dim)

The columns of S do not affect each other, so a program keeps a strip of them in its registers.

`step_kernel` takes one token after another, so it is batch-invariant and can save the state after
any row. It runs the short chunks. The others go in tiles of tokens.

Within a tile the changes solve a triangular system that does not depend on S, so `prepare_kernel`
inverts all of those at once, and `scan_kernel` is left with a few matmuls for each tile. Tiles end
where blocks do, which is where checkpoints are saved.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hookspecs.ops import BLOCK_TOKENS, DeltaLayer, PagedBatch
from host.ops.gpu.common import close_product, dot_side, find_chunk, product

TILE, LEVELS = tl.constexpr(BLOCK_TOKENS), tl.constexpr(BLOCK_TOKENS.bit_length() - 1)
FACTORS = tl.constexpr(4)
STEP_STRIP, SCAN_STRIP = 32, 64
LENGTH_EPS = tl.constexpr(1e-6)


@triton.jit
def _gates(gates, log_rate, step_bias, head, live, HEADS: tl.constexpr, VALUE_DIM: tl.constexpr):
    """The strength and the log of the decay, of the rows that `gates` points to."""
    own = gates + HEADS * VALUE_DIM + head
    step = tl.load(own + HEADS, live, 0) + tl.load(step_bias + head)
    softplus = tl.maximum(step, 0) + tl.log(1 + tl.exp(-tl.abs(step)))
    return tl.sigmoid(tl.load(own, live, 0)), -tl.exp(tl.load(log_rate + head)) * softplus


@triton.jit
def _queries_and_keys(qkv, head, key, live, HEADS, KEY_HEADS, KEY_DIM):
    queries, inside = qkv + head // (HEADS // KEY_HEADS) * KEY_DIM + key, live & (key < KEY_DIM)
    return tl.load(queries, inside, 0), tl.load(queries + KEY_HEADS * KEY_DIM, inside, 0)


@triton.jit
def _place(head, key, column, KEY_DIM, VALUE_DIM):
    """Where these elements of a head's matrix lie in a block, and whether it has them."""
    return (head * KEY_DIM + key) * VALUE_DIM + column, (key < KEY_DIM) & (column < VALUE_DIM)


@triton.jit
def step_kernel(
    out, qkv, gates, log_rate, step_bias, cache, chunks, block_ids, saves,
    qkv_stride, gates_stride, block_stride, most_rows,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    entry, head = chunks + 4 * (tl.program_id(0) // HEADS), tl.program_id(0) % HEADS
    first, rows = tl.load(entry).to(tl.int64), tl.load(entry + 1)
    if (rows == 0) | (rows > most_rows):
        return
    key, column = tl.arange(0, KEYS), tl.program_id(1) * STRIP + tl.arange(0, STRIP)
    place, inside = _place(head, key[:, None], column[None, :], KEY_DIM, VALUE_DIM)
    state = cache + tl.load(block_ids + tl.load(entry + 3)).to(tl.int64) * block_stride + place
    matrix = tl.where(tl.load(entry + 2) > 0, tl.load(state, inside, 0), 0)
    for token in range(rows):
        row = first + token
        source = qkv + row * qkv_stride
        q, k = _queries_and_keys(source, head, key, key >= 0, HEADS, KEY_HEADS, KEY_DIM)
        v = tl.load(
            source + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + column, column < VALUE_DIM, 0
        )
        strength, log_decay = _gates(
            gates + row * gates_stride, log_rate, step_bias, head, token >= 0, HEADS, VALUE_DIM
        )
        q *= tl.rsqrt((tl.sum(q * q, 0) + LENGTH_EPS) * KEY_DIM)
        k *= tl.rsqrt(tl.sum(k * k, 0) + LENGTH_EPS)
        matrix *= tl.exp(log_decay)
        change = (v - tl.sum(k[:, None] * matrix, 0)) * strength
        matrix = tl.fma(k[:, None], change[None, :], matrix)
        target = out + (row * HEADS + head) * VALUE_DIM + column
        tl.store(target, tl.sum(q[:, None] * matrix, 0), column < VALUE_DIM)
        if saves is not None:  # noqa: SIM102
            if tl.load(saves + row) >= 0:
                tl.store(
                    cache + tl.load(saves + row).to(tl.int64) * block_stride + place, matrix, inside
                )
    tl.store(state, matrix, inside)


@triton.jit
def _product(left, right, EXACT: tl.constexpr):
    """Only a product's operands are rounded. The state stays float32."""
    if EXACT:
        result = close_product(left, right)
    else:
        result = product(left.to(tl.bfloat16), right.to(tl.bfloat16), None)
    return result


@triton.jit
def _tile(entry, number):
    """The rows of a chunk's tile, and which of them are the chunk's."""
    token = number * TILE - tl.load(entry + 2) % TILE + tl.arange(0, TILE)
    return (tl.load(entry) + token).to(tl.int64), (token >= 0) & (token < tl.load(entry + 1))


@triton.jit(do_not_specialize=["sequences"])
def prepare_kernel(
    squares, factors, qkv, gates, log_rate, step_bias, chunks, sequences, qkv_stride, gates_stride,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr, EXACT: tl.constexpr,
):  # fmt: skip
    """`squares` gets what turns errors into changes, and what turns changes into outputs."""
    entry, number = find_chunk(chunks, sequences, tl.program_id(0), TILE, 2)
    row, live = _tile(entry, number)
    if (tl.load(entry + 1) <= TILE) | (tl.max(live.to(tl.int32), 0) == 0):
        return
    head, source = tl.program_id(1), qkv + row[:, None] * qkv_stride
    key = tl.arange(0, KEYS)[None, :]
    q, k = _queries_and_keys(source, head, key, live[:, None], HEADS, KEY_HEADS, KEY_DIM)
    q_scale = tl.rsqrt((tl.sum(q * q, 1) + LENGTH_EPS) * KEY_DIM)
    k_scale = tl.rsqrt(tl.sum(k * k, 1) + LENGTH_EPS)
    strength, log_decay = _gates(
        gates + row * gates_stride, log_rate, step_bias, head, live, HEADS, VALUE_DIM
    )
    log_decay = tl.where(live, log_decay, 0)
    so_far, in_all = tl.cumsum(log_decay, 0), tl.sum(log_decay, 0)

    i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    fade = tl.exp(tl.where(i >= j, so_far[:, None] - so_far[None, :], -1e30)) * k_scale[None, :]
    lower = _product(k, tl.trans(k), EXACT) * fade * (strength * k_scale)[:, None]
    # Invert I + lower, in diagonal blocks that double. A power series would cancel badly.
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0))
    precision: tl.constexpr = "tf32x3" if EXACT else "tf32"
    for level in range(1, LEVELS):
        joining = tl.where((i ^ j) >> level == 1, lower, 0)
        joined = tl.dot(inverse, joining, input_precision=precision)
        inverse -= tl.dot(joined, inverse, input_precision=precision)

    at = row * HEADS + head
    square = squares + at[:, None] * 2 * TILE + j
    tl.store(square, inverse * strength[None, :], live[:, None])
    tl.store(
        square + TILE, _product(q, tl.trans(k), EXACT) * fade * q_scale[:, None], live[:, None]
    )
    tl.store(factors + at * FACTORS, k_scale * tl.exp(so_far), live)
    tl.store(factors + at * FACTORS + 1, q_scale * tl.exp(so_far), live)
    tl.store(factors + at * FACTORS + 2, k_scale * tl.exp(in_all - so_far), live)
    tl.store(factors + at * FACTORS + 3, tl.exp(in_all), live)


@triton.jit
def scan_kernel(
    out, squares, factors, qkv, cache, chunks, block_ids, saves, qkv_stride, block_stride,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr, STRIP: tl.constexpr, EXACT: tl.constexpr,
):  # fmt: skip
    """All is transposed, so that the strip's registers are the tensor cores' left side."""
    entry, head = chunks + 4 * (tl.program_id(0) // HEADS), tl.program_id(0) % HEADS
    first, rows, start = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if rows <= TILE:
        return
    key, column = tl.arange(0, KEYS), (tl.program_id(1) * STRIP + tl.arange(0, STRIP))[:, None]
    place, inside = _place(head, key[None, :], column, KEY_DIM, VALUE_DIM)
    state = cache + tl.load(block_ids + tl.load(entry + 3)).to(tl.int64) * block_stride + place
    matrix = tl.where(start > 0, tl.load(state, inside, 0), 0)
    for begin in range(-(start % TILE), rows, TILE):
        token = begin + tl.arange(0, TILE)[None, :]
        row, live = (first + token).to(tl.int64), (token >= 0) & (token < rows)
        source, at = qkv + row * qkv_stride, row * HEADS + head
        q, k = _queries_and_keys(source, head, key[:, None], live, HEADS, KEY_HEADS, KEY_DIM)
        wanted = live & (column < VALUE_DIM)
        v = tl.load(source + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + column, wanted, 0)
        square, factor = (
            squares + at * 2 * TILE + tl.arange(0, TILE)[:, None],
            factors + at * FACTORS,
        )
        last = (first + tl.minimum(begin + TILE, rows) - 1).to(tl.int64)

        errors = v - _product(matrix, k, EXACT) * tl.load(factor, live, 0)
        changes = _product(errors, tl.load(square, live, 0), EXACT)
        read = _product(matrix, q, EXACT) * tl.load(factor + 1, live, 0)
        read += _product(changes, tl.load(square + TILE, live, 0), EXACT)
        tl.store(out + at * VALUE_DIM + column, read, wanted)
        matrix *= tl.load(factors + (last * HEADS + head) * FACTORS + 3)
        matrix += _product(changes * tl.load(factor + 2, live, 0), tl.trans(k), EXACT)
        if saves is not None:  # noqa: SIM102
            if tl.load(saves + last) >= 0:
                tl.store(
                    cache + tl.load(saves + last).to(tl.int64) * block_stride + place,
                    matrix,
                    inside,
                )
    tl.store(state, matrix, inside)


def recall(
    qkv: Tensor, gates: Tensor, layer: DeltaLayer, batch: PagedBatch, invariant: bool, exact: bool
) -> Tensor:
    """Each head's output, before its norm and its gate. `exact` is for a model in float32."""
    rows, sequences, heads, dim = len(qkv), len(batch.chunks), len(layer.log_rate), layer.norm.width
    sizes = {"HEADS": heads, "KEY_HEADS": layer.key_heads, "KEY_DIM": layer.key_dim}
    sizes |= {"VALUE_DIM": dim, "KEYS": dot_side(layer.key_dim)}
    inputs = qkv, gates, layer.log_rate, layer.step_bias
    state = batch.cache[:, layer.offset :], batch.chunks, batch.block_ids, batch.saves
    strides, block_stride = (qkv.stride(0), gates.stride(0)), batch.cache.stride(0)
    out = qkv.new_empty(rows, heads * dim)
    most_rows = 2**30 if invariant else BLOCK_TOKENS
    step_kernel[sequences * heads, triton.cdiv(dim, STEP_STRIP)](
        out, *inputs, *state, *strides, block_stride, most_rows, STRIP=STEP_STRIP, **sizes
    )
    if rows <= most_rows or rows == sequences:
        return out
    squares = qkv.new_empty(rows, heads, 2 * BLOCK_TOKENS, dtype=None if exact else torch.bfloat16)
    factors = qkv.new_empty(rows, heads, FACTORS.value)
    prepare_kernel[rows // BLOCK_TOKENS + 2 * sequences, heads](
        squares, factors, *inputs, batch.chunks, sequences, *strides,
        EXACT=exact, num_warps=2, **sizes,
    )  # fmt: skip
    scan_kernel[sequences * heads, triton.cdiv(dim, SCAN_STRIP)](
        out, squares, factors, qkv, *state, strides[0], block_stride,
        STRIP=SCAN_STRIP, EXACT=exact, num_stages=1 if exact else 2, **sizes,
    )  # fmt: skip
    return out
