"""Loads requests' KV through connectors before they reach the scheduler, and exports it."""

import bisect
import logging
import math
from collections import abc
from concurrent.futures import Future
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import msgspec

from hookspecs import Export, KVConnector, Lease, Load, Metrics, RequestError
from host.engine.cache import KVCache
from host.engine.leases import Leases
from host.engine.scheduler import Scheduler
from host.engine.sequence import Sequence
from host.plugins.errors import FAULTS
from host.worker.orders import Transfer

logger = logging.getLogger(__name__)

GRACE_SECONDS = 2
"""After a load's deadline, for a transport with the same deadline to report."""


@dataclass(eq=False)
class Loading:
    """A match, from the queue to the end of its lease."""

    sequence: Sequence
    owner: str
    tokens: int
    lease: Lease | None = None
    deadline: float = math.inf
    required: bool = False


class Transfers:
    def __init__(
        self,
        scheduler: Scheduler,
        cache: KVCache,
        start: abc.Callable[[Transfer], abc.Sequence[Future[None]]],
        clock: abc.Callable[[], float],
        metrics: Metrics,
    ) -> None:
        """`start` hands a transfer to every rank, and returns a future for each."""
        self.connectors: dict[str, KVConnector] = {}
        self.leases = Leases(cache)
        self._scheduler = scheduler
        self._cache = cache
        self._start = start
        self._clock = clock
        self._of: dict[Sequence, Loading] = {}  # Those that their request still waits for.
        self._queue: list[Loading] = []  # Those that wait for room, by rank.
        self._started: dict[int, Loading] = {}  # By lease.
        self._exporters: dict[int, str] = {}  # The same.
        self._loaded = metrics.counter("kv_loaded_tokens", "Prompt tokens that connectors loaded.")
        self._failures = metrics.counter("kv_load_failures", "Loads that failed or timed out.")
        self._lost = metrics.counter("kv_export_failures", "Exports that failed.")

    @property
    def only_stalled(self) -> bool:
        """Whether there are leases, and all are of loads that may never report."""
        now = self._clock() - GRACE_SECONDS
        return 0 < len(self.leases) == sum(one.deadline <= now for one in self._started.values())

    def offer(self, sequence: Sequence) -> None:
        """On arrival, even if a pause then holds it."""
        best = Loading(sequence, "", 0)
        for name in self.connectors:
            if self._ask(name, "wants_export", bool, sequence):
                sequence.exporters.append(name)
            offered = self._ask(name, "match", int, sequence) or 0
            if (tokens := self._cache.loadable(sequence, offered)) > best.tokens:
                best = Loading(sequence, name, tokens)
        if best.tokens:
            self._of[sequence] = best
        else:
            self._forget(best)

    def add(self, sequence: Sequence) -> None:
        if loading := self._of.get(sequence):
            bisect.insort(self._queue, loading, key=attrgetter("sequence.rank"))
        else:
            self._scheduler.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if loading := self._of.get(sequence):
            self._give_up(loading)
        else:
            self._scheduler.remove(sequence)

    def advance(self, may_start: bool = True) -> dict[Sequence, RequestError]:
        """Take in what has ended, and start what has room. Returns the requests that failed."""
        if not (self._queue or self._started or self._exporters):
            self._scheduler.barrier = None
            return {}
        ended = []
        for id, why in self.leases.collect().items():
            if id in self._started:
                ended.append((self._started.pop(id), why))
            elif (owner := self._exporters.pop(id)) and why:
                self._lost.inc()
                logger.warning("Plugin %s could not export a prompt's KV: %s", owner, why)
        now = self._clock()
        ended += [(one, "it timed out") for one in self._started.values() if one.deadline <= now]
        failed = {}
        for loading, why in ended:
            if loading.sequence not in self._of:
                continue  # Its request has moved on.
            if why is None:
                self._succeed(loading)
            elif error := self._fail(loading, why):
                failed[loading.sequence] = error
        while may_start and self._queue and self._begin(self._queue[0]):
            pass
        self._scheduler.barrier = self._queue[0].sequence.rank if self._queue else None
        return failed

    def export(self, sequence: Sequence) -> dict[str, Any]:
        """Offer a computed prompt to the connectors that asked. Returns fields for the reply."""
        extensions: dict[str, Any] = {}
        for name in sequence.exporters:
            lease = self.leases.open(sequence, 0, sequence.prompt_length - 1)
            export = self._ask(name, "export", Export | None, sequence, lease) or Export()
            futures = [] if export.until is None else [export.until]
            if export.ticket is not None:
                futures += self._start(Transfer(name, "export", lease, export.ticket))
            if futures:
                self._exporters[lease.id] = name
            self.leases.close_after(lease, futures)
            extensions |= export.extensions
        return extensions

    def _begin(self, loading: Loading) -> bool:
        """Whether the head of the queue has left it."""
        sequence = loading.sequence
        if self._cache.cached_tokens(sequence) >= loading.tokens:
            self._give_up(loading)
            self._scheduler.add(sequence)
            return True
        if not self._scheduler.reserve(sequence, loading.tokens):
            return False
        del self._queue[0]
        loading.lease = lease = self.leases.open(sequence, sequence.computed, loading.tokens)
        self._started[lease.id] = loading
        if load := self._ask(loading.owner, "load", Load, sequence, lease):
            loading.deadline, loading.required = self._clock() + load.timeout_seconds, load.required
            futures = self._start(Transfer(loading.owner, "load", lease, load.ticket))
        else:
            futures = [failure := Future[None]()]
            failure.set_exception(RuntimeError("its connector failed"))
        self.leases.close_after(lease, futures)
        return True

    def _succeed(self, loading: Loading) -> None:
        self._loaded.inc(loading.tokens - loading.sequence.computed)
        self._forget(self._of.pop(loading.sequence))
        self._scheduler.join(loading.sequence, loading.tokens)

    def _fail(self, loading: Loading, why: str) -> RequestError | None:
        self._failures.inc()
        self._give_up(loading, why)
        self._scheduler.add(loading.sequence)
        problem = f"plugin {loading.owner} could not load the prompt's KV: {why}"
        logger.warning(
            "%s %s", "Failing a request:" if loading.required else "Recomputing:", problem
        )
        return RequestError(problem, status=502) if loading.required else None

    def _give_up(self, loading: Loading, failure: str | None = None) -> None:
        """A read may still write to the blocks, so the lease alone holds them from now on."""
        del self._of[loading.sequence]
        if loading.lease:
            self._scheduler.unreserve(loading.sequence)
        elif loading in self._queue:
            self._queue.remove(loading)
        self._forget(loading, failure)

    def _forget(self, loading: Loading, failure: str | None = None) -> None:
        for name in self.connectors:
            own = failure if name == loading.owner else None
            self._ask(name, "forget", object, loading.sequence, own)

    def _ask(self, name: str, method: str, kind: Any, sequence: Sequence, *more: object) -> Any:
        try:
            answer = getattr(self.connectors[name], method)(sequence.view, *more)
            if not isinstance(answer, kind):
                raise TypeError(f"expected {kind}, got {answer!r}")
            _require_usable(answer)
        except FAULTS:
            logger.exception("The KV connector of plugin %s failed in %s", name, method)
            return None
        return answer


def _require_usable(answer: object) -> None:
    """Structs do not check their fields, and later a wrong one would stop the engine."""
    if isinstance(answer, Load):
        msgspec.convert(msgspec.structs.asdict(answer), Load)
    elif isinstance(answer, Export):
        msgspec.json.encode(dict(answer.extensions))
        if not (
            isinstance(answer.until, Future | None) and isinstance(answer.ticket, bytes | None)
        ):
            raise TypeError("until must be a concurrent.futures.Future, and ticket must be bytes")
