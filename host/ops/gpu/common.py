"""What several kernels share."""

import triton
import triton.language as tl

SMALLEST_DOT = 16
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
SCAN = tl.constexpr(64)
"""Chunks that a search looks at at once."""
INFINITY = tl.constexpr(float("inf"))


def dot_side(length: int) -> int:
    return max(1 << (length - 1).bit_length(), SMALLEST_DOT)


@triton.jit
def product(left, right, onto):
    if INTERPRETED:  # The interpreter multiplies bfloat16's bits as if they were integers.
        left, right = left.to(tl.float32), right.to(tl.float32)
    if left.dtype == tl.float32:
        result = tl.dot(left, right, onto, input_precision="ieee")
    else:
        result = tl.dot(left, right, onto)
    return result


@triton.jit
def close_product(left, right):
    """Of float32, on the tensor cores and almost without rounding."""
    return tl.dot(left, right, input_precision="tf32x3")


@triton.jit
def find_chunk(chunks, sequences, tile, TOKENS: tl.constexpr, SPARE: tl.constexpr):
    """A tile's chunk, and its number in it. Chunk i begins at tile first_row // TOKENS + SPARE * i.

    The number of tiles then depends only on the numbers of rows and chunks, as a graph needs.
    """
    chunk = tile * 0 - 1
    for first in range(0, sequences, SCAN):
        others = first + tl.arange(0, SCAN)
        begins = tl.load(chunks + 4 * others, others < sequences, 0) // TOKENS + SPARE * others
        chunk += tl.sum(((begins <= tile) & (others < sequences)).to(tl.int32), 0)
    entry = chunks + 4 * chunk
    return entry, tile - SPARE * chunk - tl.load(entry) // TOKENS


@triton.jit
def threshold(values, count, low, high, wanted, best, rate, TILE: tl.constexpr):
    """The highest value from `low` to `high` such that those at least as high weigh `wanted`.

    A value weighs 2 ** ((value - best) * rate). Nothing is sorted: each pass halves the range, and
    moves its end to a value that is there.
    """
    while low < high:
        pivot = low * 0.5 + high * 0.5
        pivot = tl.where(pivot > low, pivot, high)
        weight = tl.zeros([TILE], tl.float32)
        above, below = weight + INFINITY, weight - INFINITY
        for first in tl.range(0, count, TILE, num_stages=3):
            at = first + tl.arange(0, TILE)
            x = tl.load(values + at, at < count, -INFINITY)
            passes = x >= pivot
            weight += tl.where(passes, tl.exp2((tl.maximum(x, pivot) - best) * rate), 0)
            above = tl.minimum(above, tl.where(passes, x, INFINITY))
            below = tl.maximum(below, tl.where(x < pivot, x, -INFINITY))
        if tl.sum(weight, 0) >= wanted:
            low = tl.min(above, 0)
        else:
            high = tl.max(below, 0)
    return low
