"""The prefill side: the KV that this server holds for others, and its answers about it."""

import logging
import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from hookhost_kv_nixl import wire
from hookspecs import Lease, Metrics

logger = logging.getLogger(__name__)

LONGEST_SECONDS = 300
"""Heartbeats renew a lease only this long: two full servers could wait for each other for ever."""


@dataclass(eq=False)
class Hold:
    """One prompt's blocks."""

    lease: Lease
    prompt: bytes
    fingerprint: str
    done: Future[None] = field(default_factory=Future)


@dataclass
class Entry:
    """What one call left: a hold for each of its choices."""

    request_id: str
    began: float
    deadline: float = 0.0
    holds: list[Hold] = field(default_factory=list)
    prompts: set[bytes] = field(default_factory=set)
    """Also those whose holds have ended."""


class Holds:
    def __init__(
        self,
        seconds: float,
        endpoints: Sequence[wire.Endpoint],
        fingerprint: Callable[[], str],
        clock: Callable[[], float],
        metrics: Metrics,
    ) -> None:
        self.engine_id = secrets.token_hex(16)
        self._seconds = seconds
        self._endpoints = endpoints
        self._fingerprint = fingerprint
        self._clock = clock
        self._entries: dict[str, Entry] = {}
        self._lock = threading.Lock()
        self._expired = metrics.counter("nixl_num_kv_expired_reqs", "Leases that nobody released.")

    def add(self, token: str, request_id: str, prompt: bytes, lease: Lease) -> Future[None]:
        with self._lock:
            entry = self._entries.setdefault(token, Entry(request_id, self._clock()))
            entry.deadline = self._clock() + self._seconds
            entry.prompts.add(prompt)
            entry.holds.append(hold := Hold(lease, prompt, self._fingerprint()))
            return hold.done

    def expire(self) -> None:
        with self._lock:
            now = self._clock()
            for token in [token for token, entry in self._entries.items() if entry.deadline <= now]:
                entry = self._entries[token]
                logger.warning(
                    "The KV lease of request %s expired after %.0f s: no decode server released it",
                    entry.request_id,
                    now - entry.began,
                )
                self._expired.inc()
                self._release(token, None)

    def answer(self, question: wire.Question) -> wire.Answer | None:
        with self._lock:
            match question:
                case wire.Claim() | wire.Confirm() if question.engine_id != self.engine_id:
                    return wire.Denial("the lease is from another server, or from before a restart")
                case wire.Claim() | wire.Confirm() if question.token not in self._entries:
                    return wire.Denial("the lease has expired, or has been used")
                case wire.Claim():
                    return self._grant(question)
                case wire.Confirm(_, token, id):
                    held = any(hold.lease.id == id for hold in self._entries[token].holds)
                    return wire.Confirmed() if held else wire.Denial("the lease ended in the read")
                case wire.Renew(tokens):
                    for token in self._entries.keys() & tokens:
                        self._renew(self._entries[token])
                case wire.Release(token, prompt):
                    self._release(token, prompt)
            return None

    def _grant(self, claim: wire.Claim) -> wire.Answer:
        entry = self._entries[claim.token]
        hold = next((hold for hold in entry.holds if hold.prompt == claim.prompt), None)
        if not hold:
            return wire.Denial("the lease is for another prompt or cache_salt, or another adapter")
        if hold.fingerprint != self._fingerprint():
            return wire.Denial("its weights have been updated since")
        if hold.fingerprint != claim.unsharded_fingerprint:
            return wire.Denial("its fingerprint differs: it has other weights, dtype or kernels")
        self._renew(entry)
        return wire.Grant(hold.lease.id, hold.lease.block_ids, self._endpoints)

    def _renew(self, entry: Entry) -> None:
        wanted = min(self._clock() + self._seconds, entry.began + LONGEST_SECONDS)
        entry.deadline = max(entry.deadline, wanted)

    def _release(self, token: str, prompt: bytes | None) -> None:
        if not (entry := self._entries.get(token)):
            logger.debug("A lease that had ended was released again")
            return
        ending = entry.holds[:]
        if prompt in entry.prompts:
            ending = [hold for hold in ending if hold.prompt == prompt]
        if prompt:  # Claims get a prompt's first hold, so that one must be the last to go.
            ending = ending[-1:]
        for hold in ending:
            entry.holds.remove(hold)
            hold.done.set_result(None)
        if not entry.holds:
            del self._entries[token]
