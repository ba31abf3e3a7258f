"""Loads requests' KV through connectors before they reach the scheduler, and exports it."""

import logging
import math
from collections import abc
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from hookspecs import Export, KVConnector, Load, Metrics, RequestError
from host.engine.cache import KVCache
from host.engine.leases import Leases
from host.engine.sequence import Sequence
from host.plugins.errors import FAULTS
from host.worker.orders import Transfer

logger = logging.getLogger(__name__)

GRACE_SECONDS = 2
"""Extra time after a load's deadline, so that a transport with the same one can report first."""


@dataclass(eq=False)
class Loading:
    """A connector's match, from the request's arrival to the end of its lease."""

    sequence: Sequence
    owner: str
    tokens: int
    deadline: float = math.inf
    required: bool = False


class EndedLoad(NamedTuple):
    sequence: Sequence
    tokens: int
    """How many of its tokens now have their KV, or 0 if the load has failed."""
    error: RequestError | None = None
    """Set if the request must fail with its load."""


class Transfers:
    """Talks to the connectors and keeps their leases. The core decides where a request waits."""

    def __init__(
        self,
        cache: KVCache,
        start: abc.Callable[[Transfer], abc.Sequence[Future[None]]],
        clock: abc.Callable[[], float],
        metrics: Metrics,
    ) -> None:
        """`start` hands a transfer to every rank, and returns a future for each."""
        self.connectors: dict[str, KVConnector] = {}
        self.leases = Leases(cache)
        self._cache = cache
        self._start = start
        self._clock = clock
        self._of: dict[Sequence, Loading] = {}  # Those that their request still waits for.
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
        """Ask the connectors about a request when it arrives, even during a pause."""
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

    def matched(self, sequence: Sequence) -> int:
        """How many tokens a connector is to load for it. It is 0 once the load has ended."""
        return self._of[sequence].tokens if sequence in self._of else 0

    def load(self, sequence: Sequence) -> None:
        """Start loading its match into the blocks that it has been given."""
        loading = self._of[sequence]
        lease = self.leases.open(sequence, sequence.computed, loading.tokens)
        self._started[lease.id] = loading
        if load := self._ask(loading.owner, "load", Load, sequence, lease):
            loading.deadline, loading.required = self._clock() + load.timeout_seconds, load.required
            futures = self._start(Transfer(loading.owner, "load", lease, load.ticket))
        else:
            futures = [failure := Future[None]()]
            failure.set_exception(RuntimeError("its connector failed"))
        self.leases.close_after(lease, futures)

    def cancel(self, sequence: Sequence) -> None:
        """Drop its match, if it has one. A load that has started runs on, under its lease."""
        if loading := self._of.pop(sequence, None):
            self._forget(loading)

    def collect(self) -> list[EndedLoad]:
        """The loads that have succeeded, failed or timed out, and that a request still awaits."""
        if not (self._started or self._exporters):
            return []
        ended = []
        for id, why in self.leases.collect().items():
            if id in self._started:
                ended.append((self._started.pop(id), why))
            elif (owner := self._exporters.pop(id)) and why:
                self._lost.inc()
                logger.warning("Plugin %s could not export a prompt's KV: %s", owner, why)
        now = self._clock()
        ended += [(one, "it timed out") for one in self._started.values() if one.deadline <= now]
        return [self._finish(one, why) for one, why in ended if one.sequence in self._of]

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

    def _finish(self, loading: Loading, failure: str | None) -> EndedLoad:
        sequence = loading.sequence
        self._forget(self._of.pop(sequence), failure)
        if failure is None:
            self._loaded.inc(loading.tokens - sequence.computed)
            return EndedLoad(sequence, loading.tokens)
        self._failures.inc()
        problem = f"plugin {loading.owner} could not load the prompt's KV: {failure}"
        logger.warning(
            "%s %s", "Failing a request:" if loading.required else "Recomputing:", problem
        )
        error = RequestError(problem, status=502) if loading.required else None
        return EndedLoad(sequence, 0, error)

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
    """Validate a connector's answer now, since a wrong field would later stop the engine."""
    if isinstance(answer, Load):
        msgspec.convert(msgspec.structs.asdict(answer), Load)
    elif isinstance(answer, Export):
        msgspec.json.encode(dict(answer.extensions))
        if not (
            isinstance(answer.until, Future | None) and isinstance(answer.ticket, bytes | None)
        ):
            raise TypeError("until must be a concurrent.futures.Future, and ticket must be bytes")
