"""Runs one batch of chunks through the model."""

from collections.abc import Sequence
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor

from hookspecs import TokenLogprobs
from host.models.model import Model
from host.ops.interface import Ops, PagedBatch
from host.worker import sampler
from host.worker.step import Chunk, ChunkResult

SCORED_ROWS = 48
"""Prompt positions whose logits are held at once: each is as long as the vocabulary."""


def _int32(values: Sequence[object]) -> Tensor:
    return torch.from_numpy(np.array(values, np.int32))


class Runner:
    def __init__(self, ops: Ops, model: Model, caches: Sequence[Tensor]) -> None:
        self._ops = ops
        self._model = model
        self._caches = caches

    @torch.inference_mode()
    def run(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        rows = [0, *accumulate(chunk.end - chunk.start for chunk in chunks)]
        token_ids = _int32([token for c in chunks for token in c.tokens[c.start : c.end]])
        state = [self._paged(group, chunks, rows) for group in range(len(self._caches))]
        hidden = self._model.forward(token_ids, state)

        results: dict[int, ChunkResult] = {}
        if sampled := [index for index, chunk in enumerate(chunks) if chunk.sample]:
            logits = self._model.logits(hidden[_int32([rows[index + 1] - 1 for index in sampled])])
            picks = sampler.sample(self._ops, logits, [chunks[index] for index in sampled])
            results.update(zip(sampled, picks, strict=True))
        for index, chunk in enumerate(chunks):
            result = results.setdefault(index, ChunkResult())
            if chunk.score:
                result.prompt_logprobs = self._score(chunk, hidden[rows[index] :])
        return [results[index] for index in range(len(chunks))]

    def _paged(self, group: int, chunks: Sequence[Chunk], rows: Sequence[int]) -> PagedBatch:
        tables = [chunk.block_ids[group] for chunk in chunks]
        first_blocks = accumulate(map(len, tables), initial=0)
        places = [
            (row, chunk.end - chunk.start, chunk.start, first_block)
            for chunk, row, first_block in zip(chunks, rows, first_blocks, strict=False)
        ]
        return PagedBatch(self._caches[group], _int32(places), _int32(list(chain(*tables))))

    def _score(self, chunk: Chunk, hidden: Tensor) -> list[TokenLogprobs]:
        count = chunk.sampling.prompt_logprobs or 0
        wanted = hidden[chunk.score.start - chunk.start : chunk.score.stop - chunk.start]
        rows = chain.from_iterable(
            self._ops.log_softmax(self._model.logits(part)) for part in wanted.split(SCORED_ROWS)
        )
        return [
            sampler.describe_odds(row, chunk.tokens[position + 1], count)
            for position, row in zip(chunk.score, rows, strict=True)
        ]
