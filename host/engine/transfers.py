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
EXPORT_SECONDS = 30
"""After this long an export counts as stalled, unless it has its own timeout."""


@dataclass(eq=False)
class Loading:
    """A connector's match, from the request's arrival to the end of its lease."""

    sequence: Sequence
    owner: str
    tokens: int
    deadline: float = math.inf
    required: bool = False


class Exporting(NamedTuple):
    owner: str
    deadline: float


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
        wake: abc.Callable[[], object],
    ) -> None:
        """`start` hands a transfer to every rank, and returns a future for each."""
        self.connectors: dict[str, KVConnector] = {}
        self.older: set[str] = set()
        """Those of API 1.0, which tell KV apart only by its salt and its tokens."""
        self.leases = Leases(cache, wake)
        self._cache = cache
        self._start = start
        self._clock = clock
        self._of: dict[Sequence, Loading] = {}  # Those that their request still waits for.
        self._started: dict[int, Loading] = {}  # By lease.
        self._exporters: dict[int, Exporting] = {}  # The same.
        self._full: set[str] = set()  # The connectors whose latest export was skipped.
        self._loaded = metrics.counter("kv_loaded_tokens", "Prompt tokens that connectors loaded.")
        self._failures = metrics.counter("kv_load_failures", "Loads that failed or timed out.")
        self._lost = metrics.counter("kv_export_failures", "Exports that failed.")

    @property
    def only_stalled(self) -> bool:
        """Whether there are leases, and all are of transfers that may never report."""
        now = self._clock() - GRACE_SECONDS
        deadlines = [one.deadline for one in self._started.values()]
        deadlines += [one.deadline for one in self._exporters.values()]
        return bool(deadlines) and max(deadlines) <= now

    @property
    def loading(self) -> bool:
        """Whether a load is under way that has not timed out."""
        now = self._clock()
        return any(one.deadline > now for one in self._started.values())

    def offer(self, sequence: Sequence) -> None:
        """Ask the connectors about a request when it arrives, even during a pause."""
        best = Loading(sequence, "", 0)
        for name in self._offered(sequence):
            if self._ask(name, "wants_export", bool, sequence):
                sequence.exporters.append(name)
            offered = self._ask(name, "match", int, sequence) or 0
            if (tokens := self._cache.loadable(sequence, offered)) > best.tokens:
                best = Loading(sequence, name, tokens)
        if best.tokens:
            self._of[sequence] = best
            sequence.awaits_load = True
        else:
            self._forget(best)

    def matched(self, sequence: Sequence) -> int:
        """How many tokens a connector is to load for a sequence that awaits a load."""
        return self._of[sequence].tokens

    def may_load(self, sequence: Sequence) -> bool:
        """Whether its match fits its connector's share of the cache."""
        return self.leases.has_room(self._of[sequence].owner, sequence, self.matched(sequence))

    def required_load_error(self, sequence: Sequence) -> RequestError | None:
        """For a match that stalled loads leave no room for: it fails if they had to succeed."""
        owner = self._of[sequence].owner
        if not any(one.required for one in self._started.values() if one.owner == owner):
            return None
        self._failures.inc()
        problem = "its stalled loads fill its share of the KV cache"
        return RequestError(f"plugin {owner} could not load the prompt's KV: {problem}", status=502)

    def load(self, sequence: Sequence) -> None:
        """Start loading its match into the blocks that it has been given."""
        loading = self._of[sequence]
        lease = self.leases.open(loading.owner, sequence, sequence.computed, loading.tokens)
        self.leases.count(lease.id)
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
            elif (owner := self._exporters.pop(id).owner) and why:
                self._lost.inc()
                logger.warning("Plugin %s could not export a prompt's KV: %s", owner, why)
        now = self._clock()
        for id, export in self._exporters.items():
            if export.deadline <= now:
                self.leases.count(id)
        ended += [(one, "it timed out") for one in self._started.values() if one.deadline <= now]
        return [self._finish(one, why) for one, why in ended if one.sequence in self._of]

    def export(self, sequence: Sequence) -> dict[str, Any]:
        """Offer a computed prompt to the connectors that asked. Returns fields for the reply."""
        extensions: dict[str, Any] = {}
        for name in sequence.exporters:
            if not self._may_export(name, sequence):
                continue
            lease = self.leases.open(name, sequence, 0, sequence.prompt_length - 1)
            export = self._ask(name, "export", Export | None, sequence, lease) or Export()
            futures = [] if export.until is None else [export.until]
            if export.ticket is not None:
                futures += self._start(Transfer(name, "export", lease, export.ticket))
            if futures:
                seconds = export.timeout_seconds or EXPORT_SECONDS
                self._exporters[lease.id] = Exporting(name, self._clock() + seconds)
                if not export.timeout_seconds:
                    self.leases.count(lease.id)
            self.leases.close_after(lease, futures)
            extensions |= export.extensions
        sequence.exporters, sequence.exported = [], True
        return extensions

    def _offered(self, sequence: Sequence) -> list[str]:
        plain = not (sequence.variant or sequence.media)
        return [name for name in self.connectors if plain or name not in self.older]

    def _may_export(self, name: str, sequence: Sequence) -> bool:
        if self.leases.has_room(name, sequence, sequence.prompt_length - 1):
            self._full.discard(name)
            return True
        self._lost.inc()
        if name not in self._full:
            self._full.add(name)
            logger.warning(
                "Skipping plugin %s's exports: its unfinished transfers fill its share of the KV "
                "cache",
                name,
            )
        return False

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
        loading.sequence.awaits_load = False
        for name in self._offered(loading.sequence):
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
        if not math.isfinite(answer.timeout_seconds or 0):
            raise ValueError("timeout_seconds must be finite")
        if not (
            isinstance(answer.until, Future | None) and isinstance(answer.ticket, bytes | None)
        ):
            raise TypeError("until must be a concurrent.futures.Future, and ticket must be bytes")
