"""Turns a policy's plan into a batch, within the token budget, the priorities and the cache."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from hookspecs import Config, GenerateOutput, Metrics, RequestView, StepKind, StepPlan
from host.engine.cache import KVCache
from host.engine.media import fit_chunk, shortest_chunk
from host.engine.sequence import Draft, Sequence
from host.worker.step import ChunkResult

RANK = attrgetter("rank")


def _remove(queue: list[Sequence], sequence: Sequence) -> bool:
    index = bisect.bisect_left(queue, sequence.rank, key=RANK)
    found = index < len(queue) and queue[index] is sequence
    if found:
        del queue[index]
    return found


@dataclass
class Batch:
    """How many tokens each sequence computes in a step."""

    decodes: dict[Sequence, int] = field(default_factory=dict)
    prefills: dict[Sequence, int] = field(default_factory=dict)
    restores: dict[Sequence, int] = field(default_factory=dict)
    follows: dict[Sequence, int] = field(default_factory=dict)
    """If the previous step is still running: the row in it that samples each sequence's input."""
    drafts: dict[Sequence, Draft] = field(default_factory=dict)
    """What some of the decodes verify beside their one token."""
    draft_limit: int | None = None

    def __bool__(self) -> bool:
        return bool(self.decodes or self.prefills or self.restores)

    @property
    def kind(self) -> StepKind:
        if self.prefills:
            return "mixed" if self.decodes else "prefill"
        return "decode" if self.decodes else "restore"


class Scheduler:
    """Every sequence is in `decoding` or in `prefills`; those with blocks are in `running` too.

    All are sorted by rank. A sequence only ever preempts one of lower rank, and each fits
    the cache alone, so the first always finishes, once the leases of transfers have ended.
    """

    def __init__(self, config: Config, cache: KVCache, metrics: Metrics) -> None:
        self.token_budget = config.max_num_batched_tokens
        self.decoding: list[Sequence] = []
        self.prefills: list[Sequence] = []
        self.running: list[Sequence] = []
        self.begun: list[Sequence] = []  # Both in `prefills` and running.
        self.prefill_of: dict[RequestView, Sequence] = {}  # `prefills`, by their views.
        # The rank of the first KV load that waits for blocks.
        self.barrier: tuple[int, int] | None = None
        self._reserved = 0
        self._slots = config.max_num_seqs
        self._cache = cache

        self._preemptions = metrics.counter("num_preemptions", "Requests set back to recompute.")
        self._queries = metrics.counter("prefix_cache_queries", "Prompt tokens looked up.")
        self._hits = metrics.counter("prefix_cache_hits", "Prompt tokens found in the cache.")
        usage = metrics.gauge("kv_cache_usage_perc", "Share of KV blocks that are held, 0 to 1.")
        usage.set_function(lambda: cache.usage)

    @property
    def free_slots(self) -> int:
        return self._slots - len(self.running) - self._reserved

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self.prefills, sequence, key=RANK)
        self.prefill_of[sequence.view] = sequence

    def remove(self, sequence: Sequence) -> None:
        if not self._end_prefill(sequence):
            _remove(self.decoding, sequence)
        if _remove(self.running, sequence):
            self._cache.release(sequence)

    def reserve(self, sequence: Sequence, end: int) -> bool:
        """Give a slot and blocks to a sequence that will `join` once it is loaded up to `end`."""
        first = next((other for other in self.prefills if not other.block_ids), None)
        if first and first.rank < sequence.rank and not self._has_room(first, sequence):
            return False  # A flow of loads would otherwise take all the room that is freed.
        if not self._make_room(sequence, Batch()):
            return False
        self._cache.admit_for_load(sequence, end)
        self._reserved += 1
        return True

    def unreserve(self, sequence: Sequence) -> None:
        self._reserved -= 1
        self._cache.release(sequence)

    def join(self, sequence: Sequence, computed: int) -> None:
        local, sequence.computed = sequence.computed, computed
        self._cache.publish(sequence, computed - local, loaded=True)
        self._reserved -= 1
        self.add(sequence)
        self._begin(sequence, local)

    def can_prefill(self) -> bool:
        if self.begun or not self.prefills:
            return bool(self.begun)
        first = self.prefills[0]
        return not self._barred(first) and (self._has_room(first) or self._may_preempt(first))

    def schedule_restores(self) -> Batch:
        """Schedule the fully cached prompts that fit, wherever they are in the queue."""
        batch = Batch()
        for sequence in self._cache.repeats(self.prefills if self.free_slots else ()):
            if self._has_room(sequence):
                self._cache.admit(sequence)
                self._begin(sequence, sequence.computed)
                batch.restores[sequence] = 0
        return batch

    def schedule(self, plan: StepPlan, order: Iterable[Sequence] | None = None) -> Batch:
        """`order` is all of `prefills`, as the plan ranks them."""
        batch = Batch(draft_limit=plan.draft_token_limit)
        if plan.run_decodes:
            self._add_decodes(batch)
        if self.prefills:
            self._add_prefills(batch, plan, list(self.prefills) if order is None else order)
        return batch

    def advance(self, sequence: Sequence, count: int, result: ChunkResult) -> GenerateOutput | None:
        """Commit a chunk's result. A finished sequence keeps its blocks until `remove`."""
        try:
            output = sequence.advance(count, result)
        finally:  # Its KV is right even if sampling has failed.
            self._cache.publish(sequence, count)
        if output and self.prefills and self._end_prefill(sequence):
            bisect.insort(self.decoding, sequence, key=RANK)
        return output

    def _end_prefill(self, sequence: Sequence) -> bool:
        if not self.prefill_of.pop(sequence.view, None):
            return False
        _remove(self.begun, sequence)
        return _remove(self.prefills, sequence)

    def _add_decodes(self, batch: Batch) -> None:
        for sequence in self.decoding:
            if sequence.ready and self._grow(sequence, batch):
                batch.decodes[sequence] = 1

    def _grow(self, sequence: Sequence, batch: Batch, count: int = 1) -> bool:
        """Find blocks for its next tokens. Preemption shortens the queues only behind it."""
        while self._cache.grow(sequence, count) < count:
            if self.running[-1] is sequence:
                return False
            self._preempt_last(batch)
        return True

    def _add_prefills(self, batch: Batch, plan: StepPlan, order: Iterable[Sequence]) -> None:
        allowed, largest = (
            self.token_budget if limit is None else limit
            for limit in (plan.prefill_token_limit, plan.chunk_token_limit)
        )
        if self._cache.slides:  # A prompt may lack blocks. Preempt before a victim has a chunk.
            for sequence in self.begun:
                self._grow(sequence, batch, shortest_chunk(sequence.media, sequence.computed))
        spent, most = 0, min(allowed, self.token_budget)
        admitting = True
        under_way: set[bytes | None] = set()
        for sequence in order:
            if spent >= allowed or not largest or len(batch.prefills) == plan.max_prefills:
                break
            # Decodes that fill the budget fill the slots too, so admission then preempts one.
            if spent and spent + len(batch.decodes) == self.token_budget:
                break
            if not sequence.ready:
                continue
            if spent and sequence.whole and spent + sequence.remaining > most:
                break
            if not sequence.block_ids:
                if not admitting:
                    continue
                if under_way and self._cache.next_block(sequence) in under_way:
                    continue  # Its prefix is being computed, and will be a cache hit.
                # Nothing may overtake a request that does not fit, or small ones would starve it.
                if not (admitting := self._admit(sequence, batch)):
                    continue
            room = min(allowed, self.token_budget - len(batch.decodes)) - spent
            # A whole prompt fits the budget, and as a step's first, it may exceed a plan's limits.
            room = sequence.remaining if sequence.whole else min(room, largest)
            if sequence.media and not spent:  # So may an image that cannot be cut.
                room = max(room, shortest_chunk(sequence.media, sequence.computed))
            count = self._cache.grow(sequence, min(sequence.remaining, room))
            if not (count := fit_chunk(sequence.media, sequence.computed, count)):
                admitting = False  # It waits for room, so no later request may take that.
                continue
            while count + len(batch.decodes) > self.token_budget and sequence.media:
                batch.decodes.popitem()
            batch.prefills[sequence] = count
            spent += count
            if block := self._cache.next_block(sequence):
                under_way.add(block)

    def _has_room(self, *sequences: Sequence) -> bool:
        return self.free_slots >= len(sequences) and self._cache.fits(*sequences)

    def _barred(self, sequence: Sequence) -> bool:
        return self.barrier is not None and self.barrier < sequence.rank

    def _may_preempt(self, waiting: Sequence) -> bool:
        return bool(self.running) and waiting.request.priority < self.running[-1].request.priority

    def _make_room(self, sequence: Sequence, batch: Batch) -> bool:
        while not self._has_room(sequence):
            if not self._may_preempt(sequence):
                return False
            self._preempt_last(batch)
        return True

    def _admit(self, sequence: Sequence, batch: Batch) -> bool:
        if self._barred(sequence) or not self._make_room(sequence, batch):
            return False
        if any(self._cache.repeats([sequence])):
            return False  # It keeps its blocks for the next step, which restores it.
        self._cache.admit(sequence)
        self._begin(sequence, sequence.computed)
        return True

    def _begin(self, sequence: Sequence, hits: int) -> None:
        bisect.insort(self.running, sequence, key=RANK)
        bisect.insort(self.begun, sequence, key=RANK)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            if self._cache.reuses_prefixes:
                self._queries.inc(sequence.prompt_length)
                self._hits.inc(hits)

    def _preempt_last(self, batch: Batch) -> None:
        victim = self.running[-1]
        batch.decodes.pop(victim, None)
        self.remove(victim)
        self.add(victim)
        self._preemptions.inc()
