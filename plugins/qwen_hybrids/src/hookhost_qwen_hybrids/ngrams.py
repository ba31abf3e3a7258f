"""Hashed n-gram embeddings: which rows of the table a token reads."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, count

import numpy as np
import torch
from torch import Tensor

from hookspecs.models import Builder, Lookup


def primes_from(start: int) -> Iterator[int]:
    return (n for n in count(max(start, 2)) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def ngram_lookup(
    build: Builder, name: str, longest: int, sizes: Sequence[int], end_of_text: int
) -> Lookup:
    """Each head hashes the last 2 to `longest` tokens into a range of rows, of a prime size.

    Before position 0 and before an end of text, every token counts as an end of text.
    """
    multipliers = torch.empty(longest, dtype=torch.int64)
    stored, load = f"{name}.layer_multipliers", multipliers.copy_
    build.weight(stored, (longest,), load, dtype=torch.int64, read=lambda: multipliers)
    primes = np.array(sizes).reshape(longest - 1, -1)
    starts = np.array([0, *accumulate(sizes[:-1])]).reshape(primes.shape)
    # The table is laid out by these, so other values would read the wrong rows.
    for field, values in [("vocab_sizes", primes), ("offsets", starts)]:
        fixed = torch.from_numpy(values).flatten()
        stored = f"{name}.ngram_heads_{field}"
        build.weight(stored, (len(sizes),), lambda _: None, dtype=torch.int64, fixed=fixed)

    def row_ids(tokens: Tensor) -> Tensor:
        grams = tokens.numpy().copy()
        earlier = grams[:, 1:]
        ended = np.logical_or.accumulate((earlier == end_of_text) | (earlier < 0), axis=1)
        earlier[ended] = end_of_text
        hashes = np.bitwise_xor.accumulate(grams * multipliers.numpy(), axis=1)[:, 1:]
        return torch.from_numpy(hashes[:, :, None] % primes + starts).flatten(1)

    return Lookup(len(sizes), longest - 1, row_ids)
