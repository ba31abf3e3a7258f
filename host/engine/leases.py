"""Pins blocks for transfers, and frees them when the transfers' futures are done."""

import itertools
import queue
from collections import abc
from concurrent.futures import Future
from dataclasses import dataclass

from hookspecs import Lease
from host.engine.cache import KVCache
from host.engine.sequence import Sequence
from host.worker.transports import describe_failure


@dataclass
class _Open:
    lease: Lease
    waiting: int = 0
    error: str | None = None


class Leases:
    def __init__(self, cache: KVCache) -> None:
        self.wake: abc.Callable[[], object] = lambda: None
        """Called on any thread when `collect` has something to do."""
        self._cache = cache
        self._ids = itertools.count()
        self._open: dict[int, _Open] = {}
        self._reports: queue.SimpleQueue[tuple[int, Future[None]]] = queue.SimpleQueue()

    def __len__(self) -> int:
        return len(self._open)

    def open(self, sequence: Sequence, start: int, end: int) -> Lease:
        lease = Lease(next(self._ids), start, end, self._cache.pin(sequence, start, end))
        self._open[lease.id] = _Open(lease)
        return lease

    def close_after(self, lease: Lease, futures: abc.Sequence[Future[None]]) -> None:
        def report(future: Future[None]) -> None:
            self._reports.put((lease.id, future))
            self.wake()

        self._open[lease.id].waiting = len(futures)
        for future in futures:
            future.add_done_callback(report)
        if not futures:
            self._close(lease.id)

    def collect(self) -> dict[int, str | None]:
        """The leases that have ended since the last call, each with its first error."""
        ended = {}
        while not self._reports.empty():
            id, future = self._reports.get()
            entry = self._open[id]
            entry.waiting -= 1
            entry.error = entry.error or describe_failure(future)
            if not entry.waiting:
                ended[id] = entry.error
                self._close(id)
        return ended

    def _close(self, id: int) -> None:
        self._cache.unpin(self._open.pop(id).lease.block_ids)
