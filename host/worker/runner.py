"""Runs one batch of chunks through the model."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, islice

import torch
from torch import Tensor

from hookspecs.models import Network
from hookspecs.ops import PagedBatch
from host.ops.device import synchronize, upload
from host.ops.interface import HostOps
from host.ops.memory import lazy_zeros
from host.worker import sampler
from host.worker.captured import CapturedDecodes
from host.worker.inputs import int32, pages
from host.worker.logprobs import token_logprobs
from host.worker.orders import Copy, Pass
from host.worker.step import Chunk, ChunkResult, Pending

SCORED_ROWS = 48
"""Prompt positions whose logits are held at once: each is as long as the vocabulary."""


class Runner:
    def __init__(
        self,
        ops: HostOps,
        model: Network,
        caches: Sequence[Tensor],
        captured: CapturedDecodes | None = None,
    ) -> None:
        self._ops = ops
        self._model = model
        self._caches = caches
        self._captured = captured
        self._picked = int32([])  # The latest step's tokens, on the device.
        self._unknown: Tensor | None = None
        kinds = [group.kind for group in model.state_groups]
        self._recurrent = kinds.index("recurrent") if "recurrent" in kinds else None
        self._last_rows: Tensor | None = None  # By recurrent block, for a restored one's logits.

    def never_sample(self, token_ids: Sequence[int]) -> None:
        self._unknown = self._upload(token_ids).long() if token_ids else None

    @torch.inference_mode()
    def lead(self, chunks: Sequence[Chunk], announce: Callable[[Pass], None]) -> Pending:
        """Launch a step on rank 0. `announce` has the other ranks `follow`."""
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
        if chunks[0].follows is None:
            token_ids = self._upload(work.token_ids)
        else:
            token_ids = self._picked.index_select(0, self._upload([c.follows for c in chunks]))
        logits = self._forward(token_ids, work)

        picks: Pending | None = None
        if sampled:
            sampling = [chunks[index] for index in sampled]
            self._picked, picks = sampler.sample(self._ops, next(logits), sampling, self._unknown)
        return partial(self._collect, chunks, picks, logits)

    @torch.inference_mode()
    def _collect(
        self, chunks: Sequence[Chunk], picks: Pending | None, logits: Iterator[Tensor]
    ) -> list[ChunkResult]:
        if not picks:
            synchronize(self._ops.device)
        picked = iter(picks() if picks else ())
        results = [next(picked) if chunk.sample else ChunkResult() for chunk in chunks]
        logprobs = chain.from_iterable(map(self._ops.log_softmax, logits))
        for chunk, result in zip(chunks, results, strict=True):
            if chunk.score:
                count = chunk.sampling.prompt_logprobs or 0
                result.prompt_logprobs = [
                    token_logprobs(row, chunk.tokens[position + 1], count)
                    for position, row in enumerate(
                        islice(logprobs, len(chunk.score)), chunk.score.start
                    )
                ]
        return results

    @torch.inference_mode()
    def follow(self, work: Pass) -> None:
        for _ in self._forward(self._upload(work.token_ids), work):
            pass

    @torch.inference_mode()
    def copy(self, order: Copy) -> None:
        self._caches[order.group][order.target] = self._caches[order.group][order.source]
        if order.group == self._recurrent and self._last_rows is not None:
            self._last_rows[order.target] = self._last_rows[order.source]
        synchronize(self._ops.device)  # A transfer may touch either block next, and does not queue.

    def _forward(self, token_ids: Tensor, work: Pass) -> Iterator[Tensor]:
        """Run the model now. The logits of each portion of `work.wanted` come when asked for."""
        if self._captured and self._captured.covers(work):
            return iter([self._captured.logits(token_ids, work)])
        hidden = self._hidden(token_ids, work)
        return (self._model.logits(hidden[self._upload(rows)]) for rows in work.wanted)

    def _hidden(self, token_ids: Tensor, work: Pass) -> Tensor:
        group = self._recurrent
        states = [] if group is None else [tables[group][0] for tables in work.block_ids]
        if not token_ids.numel():
            assert self._last_rows is not None
            return self._last_rows[self._upload(states)]
        batches = [self._paged(group, work) for group in range(len(self._caches))]
        last = [end - 1 for end in accumulate(count for _, count in work.spans)]
        every_row = not set(last).issuperset(chain(*work.wanted))
        hidden = self._model.forward(token_ids, batches, every_row)
        if group is not None:
            if self._last_rows is None:
                shape = len(self._caches[group]), hidden.shape[1]
                self._last_rows = lazy_zeros(shape, hidden.dtype, hidden.device)
            self._last_rows[self._upload(states)] = hidden[self._upload(last)]
        return hidden

    def _paged(self, group: int, work: Pass) -> PagedBatch:
        chunks, block_ids = pages(work.spans, [tables[group] for tables in work.block_ids])
        device = self._ops.device
        return PagedBatch(self._caches[group], upload(chunks, device), upload(block_ids, device))

    def _upload(self, values: Sequence[object]) -> Tensor:
        return upload(int32(values), self._ops.device)
