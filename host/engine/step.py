"""A scheduled batch on its way through the workers."""

from collections import abc
from concurrent.futures import Future
from typing import Protocol

from hookspecs import StepReport
from host.engine.cache import KVCache
from host.engine.scheduler import Batch
from host.engine.sequence import NO_DRAFT, Sequence
from host.worker.orders import Copy, Transfer
from host.worker.step import Chunk, ChunkResult, Pending


class Executor(Protocol):
    def launch(self, chunks: abc.Sequence[Chunk]) -> Pending: ...

    def copy(self, order: Copy) -> None: ...

    def transfer(self, order: Transfer) -> abc.Sequence[Future[None]]: ...


class Step:
    """It takes one forward pass, or more if recurrent state must be copied within a chunk.

    A sequence does not change until the core commits what `collect` returns.
    """

    def __init__(self, batch: Batch, contended: bool, dispatched: float) -> None:
        self.batch = batch
        self.dispatched = dispatched
        self.unlaunched = batch.decodes | batch.prefills | batch.restores
        self._contended = contended
        self._starts = {s.request.request_id: s.computed for s in batch.prefills}
        self._context = sum(s.computed for s in batch.decodes) + len(batch.follows)

    def launch(self, executor: Executor, cache: KVCache) -> None:
        """Start the next forward pass."""
        left, follows = self.unlaunched, self.batch.follows
        self._counts = counts = {s: cache.stride(s, count) for s, count in left.items()}
        self.unlaunched = {s: count - counts[s] for s, count in left.items() if count > counts[s]}
        drafts = self.batch.drafts
        chunks = [
            s.chunk(n, follows.get(s), cache.reserve_saves(s, n), drafts.get(s, NO_DRAFT))
            for s, n in counts.items()
        ]
        self._pending = executor.launch(chunks)

    def collect(self) -> abc.Iterator[tuple[Sequence, int, ChunkResult]]:
        """Wait for the pass. Returns each sequence with its number of tokens and its result."""
        return zip(self._counts, self._counts.values(), self._pending(), strict=True)

    def report(self, step_id: int, service_seconds: float) -> StepReport:
        batch = self.batch
        return StepReport(
            step_id=step_id,
            kind=batch.kind,
            decode_tokens=len(batch.decodes),
            decode_context=self._context,
            prefill_tokens={s.request.request_id: n for s, n in batch.prefills.items()},
            prefill_starts=self._starts,
            service_seconds=service_seconds,
            contended=self._contended,
            draft_tokens=sum(len(draft.tokens) for draft in batch.drafts.values()),
        )
