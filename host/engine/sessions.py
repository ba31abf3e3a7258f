"""Remembers each session's latest prefix, so that the cache evicts it last."""

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from hookspecs import Config, Metrics
from host.engine.cache import KVCache
from host.engine.sequence import Sequence, SessionKey


class Session(NamedTuple):
    deadline: float
    hashes: list[list[bytes]]
    """For each cache group."""


class Sessions:
    """A session only changes the eviction order and pins nothing, so it blocks no request."""

    def __init__(
        self, config: Config, cache: KVCache, clock: Callable[[], float], metrics: Metrics
    ) -> None:
        self._ttl = config.session_ttl
        self._limit = config.max_sessions
        self._cache = cache
        self._clock = clock
        self._table: OrderedDict[SessionKey, Session] = OrderedDict()  # In order of expiry.
        count = metrics.gauge("num_sessions", "Sessions that have not ended.")
        count.set_function(self._table.__len__)
        tokens = metrics.gauge("session_retained_tokens", "Cached tokens that sessions favour.")
        tokens.set_function(cache.favoured_tokens)

    def renew(self, sequence: Sequence) -> None:
        """Called on arrival, so that the session does not expire while its request is queued."""
        if sequence.session and (session := self._table.get(sequence.session)):
            self._table[sequence.session] = session._replace(deadline=self._clock() + self._ttl)
            self._table.move_to_end(sequence.session)

    def record(self, sequence: Sequence) -> None:
        """Called when a request ends in any way, and with sliding windows, when its prompt does."""
        if not (key := sequence.session) or not self._ttl:
            return
        if sequence.request.session_final:
            self._drop(key)
            return
        hashes = self._cache.favour(sequence)  # First, so that the shared blocks stay in place.
        self._drop(key)
        self._table[key] = Session(self._clock() + self._ttl, hashes)
        if len(self._table) > self._limit:
            self._drop(next(iter(self._table)))

    def end(self, session_id: str) -> bool:
        keys = [key for key in self._table if key.id == session_id]
        for key in keys:
            self._drop(key)
        return bool(keys)

    def expire(self) -> None:
        while self._table and self._table[key := next(iter(self._table))].deadline <= self._clock():
            self._drop(key)

    def _drop(self, key: SessionKey) -> None:
        if session := self._table.pop(key, None):
            self._cache.unfavour(session.hashes)
