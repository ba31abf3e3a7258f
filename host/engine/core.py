"""The engine's queues and its step. It takes any executor and clock, so it runs without a model."""

import bisect
import math
from collections import abc
from itertools import chain

from msgspec.structs import replace

from hookspecs import (
    CacheLayout,
    Config,
    GenerateOutput,
    GenerateRequest,
    LogitsProcessor,
    Metrics,
    RequestError,
    StepReport,
)
from host.common.latency import SECONDS
from host.common.validation import require_variant
from host.engine.cache import KVCache
from host.engine.drafts import Drafts
from host.engine.masks import Masks
from host.engine.overlap import decodes_after
from host.engine.parking import Parking
from host.engine.policy import Planner
from host.engine.recurrent import RecurrentCache
from host.engine.scheduler import RANK, Batch, Scheduler
from host.engine.sequence import Constraint, Sequence
from host.engine.sessions import Sessions
from host.engine.step import Executor, Step
from host.engine.transfers import Transfers
from host.worker.logits import Processors
from host.worker.pooling import BoundPooler, Pooling
from host.worker.step import ChunkResult

MASK_PATIENCE, LEAST_MASK_PATIENCE_SECONDS = 0.25, 0.001
"""How long the next step waits for masks, as a share of the last step's time."""
ABORTED = GenerateOutput(token_ids=[], finish_reason="abort")


class Core:
    """A request is in one place: held by a pause, parked, awaiting a KV load, or scheduled."""

    def __init__(
        self,
        config: Config,
        layout: CacheLayout,
        executor: Executor,
        clock: abc.Callable[[], float],
        metrics: Metrics,
    ) -> None:
        self.clock = clock
        self.wake: abc.Callable[[], object] = lambda: None
        """Called on any thread when `step` has something new to do."""
        self.cache = (
            RecurrentCache(layout, config, executor.copy)
            if any(group.kind == "recurrent" for group in layout.groups)
            else KVCache(layout, config)
        )
        self.scheduler = Scheduler(config, self.cache, metrics)
        self.planner = Planner(self.scheduler, metrics)
        self.sessions = Sessions(config, self.cache, clock, metrics)
        self.transfers = Transfers(self.cache, executor.transfer, clock, metrics, self._wake)
        self.masks = Masks(self.scheduler.running, self._wake)
        self.drafts = Drafts(self.cache, self.masks, metrics)
        self.parking = Parking(self._dequeue, self.scheduler.add)
        self.logits_processors: abc.Mapping[str, LogitsProcessor] = {}
        self.variants: abc.Mapping[str, bytes] = {}
        """Each one's digest, by the name that a new request may give."""
        self.poolers: abc.Mapping[str, BoundPooler] = {}
        self.step_listeners: list[abc.Callable[[StepReport], object]] = [self.planner.observe]
        self._executor = executor
        self._sequences: dict[int, Sequence] = {}
        self._to_load: list[Sequence] = []  # Waiting for blocks to load KV into, sorted by rank.
        self._park_later: set[int] = set()  # Of those that are held.
        self._held: dict[int, Sequence] | None = None
        self._outputs: dict[int, GenerateOutput | RequestError] = {}
        self._overlaps = False
        self._ahead: Step | None = None  # Launched before the previous step was committed.
        self._completed = -math.inf
        self._steps = 0
        self._restored_last = False

        self._queue_time = metrics.histogram(
            "request_queue_time_seconds", "From arrival in the engine to the first step.", SECONDS
        )
        running = metrics.gauge("num_requests_running", "Requests that hold KV blocks.")
        running.set_function(lambda: len(self.scheduler.running))
        waiting = metrics.gauge("num_requests_waiting", "Requests that do not run yet.")
        waiting.set_function(
            lambda: max(self.num_active - len(self.scheduler.running), 0) + len(self._held or ())
        )

    @property
    def num_active(self) -> int:
        """Unfinished requests, apart from those that are held."""
        return len(self._sequences)

    @property
    def variants_in_use(self) -> set[bytes | None]:
        return {one.variant for one in chain(self._sequences.values(), (self._held or {}).values())}

    def __contains__(self, ticket: object) -> bool:
        return ticket in self._sequences or ticket in (self._held or ())

    def enable_overlap(self) -> None:
        """From now on, launch decode steps ahead where that is possible."""
        # Recurrent state could not be rewound if the step turned out to be unneeded.
        self._overlaps = not isinstance(self.cache, RecurrentCache)

    def add(
        self, ticket: int, request: GenerateRequest, constraint: Constraint | None = None
    ) -> None:
        """Queue a request that has a `max_tokens` and fits the cache. Lower tickets go first."""
        try:
            require_variant(request.variant, self.variants)
            processors = Processors.of(request, self.logits_processors)
        except RequestError as error:
            self._outputs[ticket] = error
            return
        variant, size = self.variants.get(request.variant or ""), self.cache.layout.tokens_per_block
        pooling = Pooling(request, self.poolers[request.pooling]) if request.pooling else None
        sequence = Sequence(
            ticket, request, self.clock(), constraint, processors, variant, size, pooling
        )
        self.sessions.renew(sequence)
        self.transfers.offer(sequence)
        if self._held is None:
            self._activate(sequence)
        else:
            self._held[ticket] = sequence

    def park(self, ticket: int, behind: bool = True) -> None:
        """Say whether a request's client is behind with its reading."""
        if sequence := self._sequences.get(ticket):
            self.parking.mark(sequence, behind)
        elif ticket in self:
            (self._park_later.add if behind else self._park_later.discard)(ticket)

    def unpark(self, ticket: int) -> None:
        self.park(ticket, behind=False)

    def abort(self, ticket: int) -> None:
        if sequence := self._sequences.pop(ticket, None):  # It may have just finished.
            self.parking.forget(sequence)
            self.masks.forget(sequence)
            self._dequeue(sequence)
            self.sessions.record(sequence)
        elif self._held and (sequence := self._held.pop(ticket, None)):
            self.transfers.cancel(sequence)

    def end_session(self, session_id: str) -> bool:
        """Returns whether it existed. Its unfinished requests continue, but do not revive it."""
        found = self.sessions.end(session_id)
        for sequence in chain(self._sequences.values(), (self._held or {}).values()):
            if sequence.session and sequence.session.id == session_id:
                sequence.session, found = None, True
        return found

    def hold(self) -> None:
        """Keep new requests from the scheduler, until `let_in`."""
        self._held = self._held or {}

    def let_in(self) -> bool:
        held, self._held = self._held or {}, None
        for ticket, sequence in held.items():
            self._activate(sequence)
            self.parking.mark(sequence, ticket in self._park_later)
        self._park_later.clear()
        return bool(held)

    def interrupt(self) -> None:
        """Abort the active requests, and tell their clients so."""
        for sequence in list(self._sequences.values()):
            self._end(sequence, ABORTED)

    def take_outputs(self) -> dict[int, GenerateOutput | RequestError]:
        """Call it after each step: a request has only one output waiting."""
        outputs, self._outputs = self._outputs, {}
        return outputs

    def step(self, frozen: bool = False) -> bool:
        """Returns whether it did any work. If not, wait for a request, a transfer or a timeout."""
        self.sessions.expire()
        for sequence in self.parking.overdrawn():
            self._end(sequence, ABORTED)
        self._advance_loads(may_start=not (frozen or self._ahead))
        step, self._ahead = self._ahead, None
        if frozen:
            if step:  # Discard it and compute it again later, so that no report includes the pause.
                step.collect()
            return False
        if not (step := step or self._launch(self._schedule())):
            return self._collect_masks(0) if self.masks else self._refuse_if_stalled()
        if self._overlaps and step.batch.kind == "decode" and not self.drafts.drafter:
            self._ahead = self._launch(
                decodes_after(step.batch.decodes, self.scheduler, self.cache)
            )
        self._commit(step)
        while step.unlaunched:
            step.launch(self._executor, self.cache)
            self._commit(step)
        seconds = self._report(step)
        if self.masks:
            self._collect_masks(max(MASK_PATIENCE * seconds, LEAST_MASK_PATIENCE_SECONDS))
        return True

    def _wake(self) -> None:
        self.wake()

    def _schedule(self) -> Batch:
        """Restores go first, but not twice in a row: a flood of repeats must not stop the rest."""
        if not (self.scheduler.decoding or self.scheduler.prefills):
            return Batch()
        restores = self.scheduler.schedule_restores
        first = restores() if self.scheduler.prefills and not self._restored_last else None
        batch = first or self.planner.next_batch() or restores()  # A plan may have made room.
        self._restored_last = bool(batch.restores)
        return batch

    def _launch(self, batch: Batch) -> Step | None:
        if not batch:
            return None
        could_prefill = bool(batch.prefills) or self.scheduler.can_prefill()
        contended = could_prefill and bool(self.scheduler.decoding) and not batch.restores
        step = Step(batch, contended, self.clock())
        self.drafts.add_to(batch, self.scheduler.token_budget)  # Its time is part of the step's.
        for sequence in chain(batch.prefills, batch.restores):
            if sequence.queued:
                sequence.queued = False
                self._queue_time.observe(step.dispatched - sequence.arrival_time)
        step.launch(self._executor, self.cache)
        return step

    def _commit(self, step: Step) -> None:
        for sequence, count, result in step.collect():
            if not sequence.block_ids:
                continue  # It ended after its step was launched.
            try:
                if draft := step.batch.drafts.get(sequence):
                    output = self._advance_through(sequence, self.drafts.accept(draft, result))
                else:
                    output = self.scheduler.advance(sequence, count, result)
            except RequestError as error:  # From sampling.
                self._end(sequence, error)
                continue
            if output:
                if sequence.exporters:
                    output = replace(output, extensions=self.transfers.export(sequence))
                    self.cache.slide(sequence)
                if self.cache.slides and len(sequence.tokens) == sequence.prompt_length + 1:
                    self.sessions.record(sequence)  # The reply will slide past the prompt's end.
                if sequence.constraint and output.token_ids:
                    self.masks.submit(sequence, output)
                else:
                    self._emit(sequence, output)

    def _advance_through(
        self, sequence: Sequence, kept: list[ChunkResult]
    ) -> GenerateOutput | None:
        """A token at a time, as without drafts. Only the last can end the reply."""
        *_, last = (self.scheduler.advance(sequence, 1, result) for result in kept)
        self.cache.settle(sequence)
        logprobs = [result.logprobs for result in kept if result.logprobs] or None
        return last and replace(last, token_ids=sequence.tokens[-len(kept) :], logprobs=logprobs)

    def _collect_masks(self, patience: float) -> bool:
        for sequence, output in (done := self.masks.collect(patience)):
            self._emit(sequence, output)
        return bool(done)

    def _emit(self, sequence: Sequence, output: GenerateOutput | RequestError) -> None:
        if isinstance(output, GenerateOutput):
            self.parking.count(sequence, output)
            if not output.finish_reason:
                self._outputs[sequence.ticket] = output
                return
        self._end(sequence, output)

    def _report(self, step: Step) -> float:
        """Returns the step's time."""
        began, self._completed = max(step.dispatched, self._completed), self.clock()
        self._steps += 1
        report = step.report(self._steps, self._completed - began)
        for listener in self.step_listeners:
            listener(report)
        return report.service_seconds

    def _advance_loads(self, may_start: bool) -> None:
        """Schedule the requests whose loads have ended, and start the loads that have room."""
        scheduler, transfers = self.scheduler, self.transfers
        for sequence, loaded, error in transfers.collect():
            if loaded:
                scheduler.join(sequence, loaded)
                continue
            scheduler.unreserve(sequence)
            scheduler.add(sequence)
            if error:
                self._end(sequence, error)
        while may_start and self._to_load:
            sequence = self._to_load[0]
            end, fits = transfers.matched(sequence), transfers.may_load(sequence)
            cached, error = self.cache.cached_tokens(sequence) >= end, None
            if cached or not (fits or transfers.loading):
                error = None if cached else transfers.required_load_error(sequence)
                transfers.cancel(sequence)
                scheduler.add(sequence)
            elif fits and scheduler.reserve(sequence, end):
                transfers.load(sequence)
            else:
                break
            del self._to_load[0]
            if error:
                self._end(sequence, error)
        # Later requests leave blocks to a load that lacks only those, and pass one that lacks more.
        first = next(filter(transfers.may_load, self._to_load[:1]), None)
        scheduler.barrier = first.rank if first else None

    def _refuse_if_stalled(self) -> bool:
        """Fail the first request if stalled transfers leave no room. Returns whether it did."""
        if not self.transfers.only_stalled:
            return False
        if waiting := set(self._sequences.values()) - self.parking.parked:
            problem = "the KV cache has no room: transfers with a stalled peer or disk hold it"
            self._end(min(waiting, key=RANK), RequestError(problem, status=503))
        return bool(waiting)

    def _end(self, sequence: Sequence, last: GenerateOutput | RequestError) -> None:
        self.abort(sequence.ticket)
        self._outputs[sequence.ticket] = last

    def _activate(self, sequence: Sequence) -> None:
        self._sequences[sequence.ticket] = sequence
        if sequence.awaits_load:
            bisect.insort(self._to_load, sequence, key=RANK)
        else:
            self.scheduler.add(sequence)

    def _dequeue(self, sequence: Sequence) -> None:
        if not sequence.awaits_load:
            self.scheduler.remove(sequence)
        elif sequence.block_ids:  # Its load may still write to them, so the lease keeps them.
            self.scheduler.unreserve(sequence)
        else:
            self._to_load.remove(sequence)
        self.transfers.cancel(sequence)
