"""Hashed n-gram embeddings: which rows of the table a token reads."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, count

import numpy as np
import torch
from torch import Tensor

from hookhost_qwen_hybrids.hybrid import Layout
from hookspecs.models import Builder
from hookspecs.ops import PagedBatch


def primes_from(start: int) -> Iterator[int]:
    return (n for n in count(max(start, 2)) if all(n % d for d in range(2, math.isqrt(n) + 1)))


class NgramHash:
    """Each head hashes the last 2 to `longest` tokens into a range of rows, of a prime size.

    A request's last tokens lie in its recurrent block. Before position 0 and before an end of
    text, every token counts as an end of text.
    """

    def __init__(
        self,
        build: Builder,
        layout: Layout,
        name: str,
        longest: int,
        sizes: Sequence[int],
        end_of_text: int,
    ) -> None:
        self._end_of_text = end_of_text
        self._kept = longest - 1
        self._offset = layout.take_floats(self._kept)
        self._multipliers = build.tensor(f"{name}.layer_multipliers", longest, dtype=torch.int64)
        self._sizes = np.array(sizes).reshape(self._kept, -1)
        self._starts = np.array([0, *accumulate(sizes[:-1])]).reshape(self._kept, -1)
        # The table is laid out by these, so other values would read the wrong rows.
        for field, values in [("vocab_sizes", self._sizes), ("offsets", self._starts)]:
            fixed = torch.from_numpy(values).flatten()
            stored = f"{name}.ngram_heads_{field}"
            build.weight(stored, (len(sizes),), lambda _: None, dtype=torch.int64, fixed=fixed)

    def row_ids(self, token_ids: Tensor, batch: PagedBatch) -> Tensor:
        """int64 [tokens * heads], on the host. It moves each request's history on."""
        tokens, kept = token_ids.cpu().numpy(), self._kept
        stored = batch.cache[:, self._offset : self._offset + kept].view(torch.int32)
        blocks = batch.block_ids[batch.chunks[:, 3]]
        histories = stored[blocks].cpu()
        grams = np.empty((len(tokens), kept + 1), np.int64)  # A token, then those before it.
        chunks = batch.chunks.tolist()
        for history, (first_row, rows, start, _) in zip(histories.numpy(), chunks, strict=True):
            own = slice(first_row, first_row + rows)
            if start == 0:
                history[:] = self._end_of_text
            known = np.concatenate([history, tokens[own]])
            history[:] = known[rows:]
            for back in range(kept + 1):
                grams[own, back] = known[kept - back :][:rows]
        stored[blocks] = histories.to(stored.device)

        earlier = grams[:, 1:]
        earlier[np.logical_or.accumulate(earlier == self._end_of_text, axis=1)] = self._end_of_text
        hashes = np.bitwise_xor.accumulate(grams * self._multipliers.cpu().numpy(), axis=1)[:, 1:]
        return torch.from_numpy((hashes[:, :, None] % self._sizes + self._starts).reshape(-1))
