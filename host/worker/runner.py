"""Runs one batch of chunks through the model."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, islice

import numpy as np
import torch
from torch import Tensor

from host.models.model import Model
from host.ops.interface import Ops, PagedBatch
from host.ops.memory import lazy_zeros
from host.worker import sampler
from host.worker.orders import Copy, Pass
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
        kinds = [group.kind for group in model.state_groups]
        self._recurrent = kinds.index("recurrent") if "recurrent" in kinds else None
        self._last_rows: Tensor | None = None  # By recurrent block, for a restored one's logits.

    @torch.inference_mode()
    def lead(self, chunks: Sequence[Chunk], announce: Callable[[Pass], None]) -> list[ChunkResult]:
        """Compute a step on rank 0. `announce` has the other ranks `follow`."""
        rows = [0, *accumulate(max(chunk.end - chunk.start, 1) for chunk in chunks)]
        sampled = [index for index, chunk in enumerate(chunks) if chunk.sample]
        scored = [
            row + position - chunk.start
            for chunk, row in zip(chunks, rows, strict=False)
            for position in chunk.score
        ]
        wanted = [[rows[index + 1] - 1 for index in sampled]] if sampled else []
        wanted += [scored[at : at + SCORED_ROWS] for at in range(0, len(scored), SCORED_ROWS)]
        work = Pass(
            [token for chunk in chunks for token in chunk.tokens[chunk.start : chunk.end]],
            [(chunk.start, chunk.end - chunk.start) for chunk in chunks],
            [chunk.block_ids for chunk in chunks],
            wanted,
        )
        announce(work)
        logits = self._forward(work)

        results = [ChunkResult() for _ in chunks]
        if sampled:
            picks = sampler.sample(self._ops, next(logits), [chunks[index] for index in sampled])
            for index, pick in zip(sampled, picks, strict=True):
                results[index] = pick
        odds = chain.from_iterable(map(self._ops.log_softmax, logits))
        for chunk, result in zip(chunks, results, strict=True):
            if chunk.score:
                count = chunk.sampling.prompt_logprobs or 0
                result.prompt_logprobs = [
                    sampler.describe_odds(row, chunk.tokens[position + 1], count)
                    for position, row in enumerate(
                        islice(odds, len(chunk.score)), chunk.score.start
                    )
                ]
        return results

    @torch.inference_mode()
    def follow(self, work: Pass) -> None:
        for _ in self._forward(work):
            pass

    @torch.inference_mode()
    def copy(self, order: Copy) -> None:
        self._caches[order.group][order.target] = self._caches[order.group][order.source]
        if order.group == self._recurrent and self._last_rows is not None:
            self._last_rows[order.target] = self._last_rows[order.source]

    def _forward(self, work: Pass) -> Iterator[Tensor]:
        """Run the model now. The logits of each portion of `work.wanted` come when asked for."""
        hidden = self._hidden(work)
        return (self._model.logits(hidden[_int32(rows)]) for rows in work.wanted)

    def _hidden(self, work: Pass) -> Tensor:
        group = self._recurrent
        states = [] if group is None else [tables[group][0] for tables in work.block_ids]
        if not work.token_ids:
            assert self._last_rows is not None
            return self._last_rows[states]
        batches = [self._paged(group, work) for group in range(len(self._caches))]
        last = [end - 1 for end in accumulate(count for _, count in work.spans)]
        every_row = not set(last).issuperset(chain(*work.wanted))
        hidden = self._model.forward(_int32(work.token_ids), batches, every_row)
        if group is not None:
            if self._last_rows is None:
                shape = len(self._caches[group]), hidden.shape[1]
                self._last_rows = lazy_zeros(shape, hidden.dtype)
            self._last_rows[states] = hidden[last]
        return hidden

    def _paged(self, group: int, work: Pass) -> PagedBatch:
        tables = [tables[group] for tables in work.block_ids]
        first_rows = accumulate((count for _, count in work.spans), initial=0)
        first_blocks = accumulate(map(len, tables), initial=0)
        places = [
            (row, count, start, block)
            for (start, count), row, block in zip(
                work.spans, first_rows, first_blocks, strict=False
            )
        ]
        return PagedBatch(self._caches[group], _int32(places), _int32(list(chain(*tables))))
