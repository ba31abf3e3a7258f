"""The step loop's body. It takes any executor and any clock, so it also runs without a model."""

import math
from collections import abc
from concurrent.futures import Future
from itertools import chain
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from hookspecs import (
    CacheLayout,
    Config,
    GenerateOutput,
    GenerateRequest,
    Metrics,
    RequestError,
    StepReport,
)
from host.engine.cache import KVCache
from host.engine.overlap import decodes_after
from host.engine.policy import Planner
from host.engine.recurrent import RecurrentCache
from host.engine.scheduler import RANK, Batch, Scheduler
from host.engine.sequence import Constraint, Sequence
from host.engine.sessions import Sessions
from host.engine.transfers import Transfers
from host.worker.orders import Copy, Transfer
from host.worker.step import Chunk, ChunkResult, Pending

Launch = abc.Callable[[abc.Sequence[Chunk]], Pending]


class Executor(Protocol):
    def run(self, chunks: abc.Sequence[Chunk]) -> abc.Sequence[ChunkResult]: ...

    def copy(self, order: Copy) -> None: ...

    def transfer(self, order: Transfer) -> abc.Sequence[Future[None]]: ...


class Flight(NamedTuple):
    """A decode step that has been launched. Its sequences know nothing of it until it lands."""

    counts: dict[Sequence, int]
    pending: Pending
    report: StepReport
    dispatched: float


class Core:
    def __init__(
        self,
        config: Config,
        layout: CacheLayout,
        executor: Executor,
        clock: abc.Callable[[], float],
        metrics: Metrics,
    ) -> None:
        self.clock = clock
        self.cache = (
            RecurrentCache(layout, config.enable_prefix_caching, executor.copy)
            if any(group.kind == "recurrent" for group in layout.groups)
            else KVCache(layout, config.enable_prefix_caching)
        )
        self.scheduler = Scheduler(config, self.cache, metrics)
        self.planner = Planner(self.scheduler, metrics)
        self.sessions = Sessions(config, self.cache, clock, metrics)
        self.transfers = Transfers(self.scheduler, self.cache, executor.transfer, clock, metrics)
        self._executor = executor
        self._sequences: dict[int, Sequence] = {}
        self._parked: set[int] = set()
        self._held: dict[int, Sequence] | None = None
        self._outputs: dict[int, GenerateOutput | RequestError] = {}
        self._launch: Launch | None = None
        self._flight: Flight | None = None
        self._completed = -math.inf
        self._steps = 0
        self._restored_last = False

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

    def __contains__(self, ticket: object) -> bool:
        return ticket in self._sequences or ticket in (self._held or ())

    def overlap(self, launch: Launch) -> None:
        """From now on, launch decode steps ahead where that is possible."""
        # Recurrent state could not be rewound after a step that was launched in vain.
        self._launch = None if isinstance(self.cache, RecurrentCache) else launch

    def add(
        self, ticket: int, request: GenerateRequest, constraint: Constraint | None = None
    ) -> None:
        """Queue a request that has a `max_tokens` and fits the cache. Lower tickets go first."""
        sequence = Sequence(ticket, request, self.clock(), constraint)
        self.sessions.renew(sequence)
        self.transfers.offer(sequence)
        if self._held is None:
            self._activate(sequence)
        else:
            self._held[ticket] = sequence

    def park(self, ticket: int) -> None:
        """Set a request aside while its client is behind. As in a preemption, its blocks go."""
        if sequence := self._sequences.get(ticket):
            self.transfers.remove(sequence)
            self._parked.add(ticket)

    def unpark(self, ticket: int) -> None:
        if ticket in self._parked:
            self._parked.remove(ticket)
            self.scheduler.add(self._sequences[ticket])

    def abort(self, ticket: int) -> None:
        self._parked.discard(ticket)
        if sequence := self._sequences.pop(ticket, None):  # It may have just finished.
            self.transfers.remove(sequence)
            self.sessions.record(sequence)
        elif self._held and (sequence := self._held.pop(ticket, None)):
            self.transfers.remove(sequence)

    def end_session(self, session_id: str) -> bool:
        """Whether there was one. Its unfinished requests go on, and do not revive it."""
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
        for sequence in held.values():
            self._activate(sequence)
        return bool(held)

    def interrupt(self) -> None:
        """Abort the active requests, and tell their clients so."""
        for sequence in list(self._sequences.values()):
            self._end(sequence, GenerateOutput(token_ids=[], finish_reason="abort"))

    def take_outputs(self) -> dict[int, GenerateOutput | RequestError]:
        """Call it after each step: a request has only one output waiting."""
        outputs, self._outputs = self._outputs, {}
        return outputs

    def step(self, frozen: bool = False) -> bool:
        """Whether anything was done. If not, only a request, a transfer or time can change that."""
        self.sessions.expire()
        for sequence, error in self.transfers.advance(not (frozen or self._flight)).items():
            self._end(sequence, error)
        if frozen and self._flight:  # It is computed again later, so no report counts the pause.
            self._flight.pending()
            self._flight = None
        if frozen or not (self._sequences or self._flight):
            return False
        if self._flight:
            self._land(self._flight)
        elif batch := self._next_batch():
            self._run(batch)
        elif self.transfers.only_stalled:
            problem = "the KV cache has no room: loads from a stalled peer may still write to it"
            self._end(min(self._sequences.values(), key=RANK), RequestError(problem, status=503))
        else:
            return False
        return True

    def _next_batch(self) -> Batch:
        """Restores go first, but not twice in a row: a flood of repeats must not stop the rest."""
        if not (self.scheduler.decoding or self.scheduler.prefills):
            return Batch()
        restores = self.scheduler.schedule_restores
        first = restores() if self.scheduler.prefills and not self._restored_last else None
        batch = first or self.planner.next_batch() or restores()  # A plan may have made room.
        self._restored_last = bool(batch.restores)
        return batch

    def _run(self, batch: Batch) -> None:
        report, dispatched = self._describe(batch), self.clock()
        if report.kind == "decode":
            chunks = [sequence.chunk(1) for sequence in batch.decodes]
            if self._launch:
                self._land(Flight(batch.decodes, self._launch(chunks), report, dispatched))
                return
            self._take_in(batch.decodes, self._executor.run(chunks))
        else:
            self._run_passes(batch.decodes | batch.prefills | batch.restores)
        self._observe(report, dispatched)

    def _run_passes(self, left: dict[Sequence, int]) -> None:
        """A step takes several if checkpoints lie within its chunks."""
        while left:
            counts = {sequence: self.cache.stride(sequence, n) for sequence, n in left.items()}
            self._take_in(counts, self._executor.run([s.chunk(n) for s, n in counts.items()]))
            left = {
                sequence: n - counts[sequence]
                for sequence, n in left.items()
                if n > counts[sequence]
            }

    def _land(self, flight: Flight) -> None:
        """Launch the step after it, if that is possible, and only then wait for this one."""
        assert self._launch
        self._flight = None
        if chunks := decodes_after(flight.counts, self.scheduler, self.cache):
            batch, dispatched = Batch(dict.fromkeys(chunks, 1)), self.clock()
            pending = self._launch(list(chunks.values()))
            self._flight = Flight(batch.decodes, pending, self._describe(batch, 1), dispatched)
        self._take_in(flight.counts, flight.pending())
        self._observe(flight.report, flight.dispatched)

    def _describe(self, batch: Batch, ahead: int = 0) -> StepReport:
        """A step `ahead` steps from now, before it runs. `_observe` adds its number and time."""
        could_prefill = bool(batch.prefills) or self.scheduler.can_prefill()
        return StepReport(
            step_id=0,
            service_seconds=0,
            kind=batch.kind,
            decode_tokens=len(batch.decodes),
            decode_context=sum(sequence.computed + ahead for sequence in batch.decodes),
            prefill_tokens={s.request.request_id: n for s, n in batch.prefills.items()},
            prefill_starts={s.request.request_id: s.computed for s in batch.prefills},
            contended=could_prefill and bool(self.scheduler.decoding) and not batch.restores,
        )

    def _observe(self, report: StepReport, dispatched: float) -> None:
        began, self._completed = max(dispatched, self._completed), self.clock()
        self._steps += 1
        seconds = self._completed - began
        self.planner.observe(replace(report, step_id=self._steps, service_seconds=seconds))

    def _take_in(self, counts: dict[Sequence, int], results: abc.Sequence[ChunkResult]) -> None:
        for (sequence, count), result in zip(counts.items(), results, strict=True):
            if not sequence.block_ids:
                continue  # It ended after its step was launched.
            try:
                output = self.scheduler.advance(sequence, count, result)
            except RequestError as error:  # From its constraint.
                self._end(sequence, error)
                continue
            if output:
                if sequence.exporters:
                    extensions, sequence.exporters = self.transfers.export(sequence), []
                    output = replace(output, extensions=extensions)
                self._outputs[sequence.ticket] = output
                if output.finish_reason:
                    self.abort(sequence.ticket)

    def _end(self, sequence: Sequence, last: GenerateOutput | RequestError) -> None:
        self.abort(sequence.ticket)
        self._outputs[sequence.ticket] = last

    def _activate(self, sequence: Sequence) -> None:
        self._sequences[sequence.ticket] = sequence
        self.transfers.add(sequence)
