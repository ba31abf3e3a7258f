"""The step loop's body. It takes any executor and any clock, so it also runs without a model."""

from collections import abc

from hookspecs import Config, GenerateOutput, GenerateRequest, Metrics, StepKind, StepReport
from host.engine.cache import KVCache
from host.engine.policy import Planner
from host.engine.scheduler import Scheduler
from host.engine.sequence import Sequence
from host.worker.step import CacheLayout, Chunk, ChunkResult

Execute = abc.Callable[[abc.Sequence[Chunk]], abc.Sequence[ChunkResult]]


class Core:
    def __init__(
        self,
        config: Config,
        layout: CacheLayout,
        execute: Execute,
        clock: abc.Callable[[], float],
        metrics: Metrics,
    ) -> None:
        self.clock = clock
        self.cache = KVCache(layout, config.enable_prefix_caching)
        self.scheduler = Scheduler(config, self.cache, metrics)
        self.planner = Planner(self.scheduler, metrics)
        self._execute = execute
        self._sequences: dict[int, Sequence] = {}
        self._steps = 0

    @property
    def has_work(self) -> bool:
        return bool(self._sequences)

    def add(self, ticket: int, request: GenerateRequest) -> None:
        """Queue a request that has a `max_tokens` and fits the cache. Tickets must rise."""
        self._sequences[ticket] = sequence = Sequence(ticket, request, self.clock())
        self.scheduler.add(sequence)

    def abort(self, ticket: int) -> None:
        if sequence := self._sequences.pop(ticket, None):  # It may have just finished.
            self.scheduler.remove(sequence)

    def step(self) -> dict[int, GenerateOutput]:
        batch = self.planner.next_batch()
        counts = batch.decodes | batch.prefills
        starts = {sequence.request.request_id: sequence.computed for sequence in batch.prefills}
        context = sum(sequence.computed for sequence in batch.decodes)
        could_prefill = bool(batch.prefills) or self.scheduler.can_prefill()
        contended = could_prefill and bool(self.scheduler.decoding)

        dispatched = self.clock()
        results = self._execute([sequence.chunk(count) for sequence, count in counts.items()])
        seconds = self.clock() - dispatched

        outputs = {}
        for (sequence, count), result in zip(counts.items(), results, strict=True):
            if output := self.scheduler.advance(sequence, count, result):
                outputs[sequence.ticket] = output
                if output.finish_reason:
                    del self._sequences[sequence.ticket]

        kind: StepKind = "decode" if not batch.prefills else "mixed" if batch.decodes else "prefill"
        self._steps += 1
        self.planner.observe(
            StepReport(
                step_id=self._steps,
                kind=kind,
                decode_tokens=len(batch.decodes),
                decode_context=context,
                prefill_tokens={s.request.request_id: n for s, n in batch.prefills.items()},
                prefill_starts=starts,
                service_seconds=seconds,
                contended=contended,
            )
        )
        return outputs
