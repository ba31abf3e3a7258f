"""Pins blocks for transfers, and frees them when the transfers' futures are done."""

import itertools
import math
import queue
from collections import Counter, abc, defaultdict
from concurrent.futures import Future
from dataclasses import dataclass

from hookspecs import Lease
from host.engine.cache import KVCache
from host.engine.sequence import Sequence
from host.worker.transports import describe_failure

SHARE = 0.5
"""Of each cache group. A block that a transport may still touch can never be taken back."""
MOST_LEASES = 4096
"""Leases of one prefix share their blocks, so their number needs its own limit."""


@dataclass
class _Open:
    lease: Lease
    owner: str
    waiting: int = 0
    error: str | None = None
    counted: bool = False


class Leases:
    """One connector's counted leases may pin only `SHARE` of the cache, or one prompt."""

    def __init__(self, cache: KVCache, wake: abc.Callable[[], object]) -> None:
        """`wake` is called, on any thread, when `collect` has something to do."""
        self._wake = wake
        self._cache = cache
        self._ids = itertools.count()
        self._open: dict[int, _Open] = {}
        self._counted: Counter[str] = Counter()  # By owner.
        self._pinned: defaultdict[tuple[str, str], Counter[int]] = defaultdict(Counter)
        """By owner and group: the counted leases of each block."""
        self._reports: queue.SimpleQueue[tuple[int, Future[None]]] = queue.SimpleQueue()

    def __len__(self) -> int:
        return len(self._open)

    def has_room(self, owner: str, sequence: Sequence, tokens: int) -> bool:
        """Whether the owner may also pin this many of the sequence's first tokens."""
        if not 0 < self._counted[owner] < MOST_LEASES:
            return not self._counted[owner]
        layout = self._cache.layout
        for index, group in enumerate(layout.groups):
            pinned = self._pinned[owner, group.name]
            blocks = math.ceil(tokens / layout.tokens_per_block) if group.kind == "attention" else 1
            table = sequence.block_ids[index][:blocks] if sequence.block_ids else ()
            if len(pinned) + blocks - len(pinned.keys() & table) > SHARE * group.num_blocks:
                return False
        return True

    def open(self, owner: str, sequence: Sequence, start: int, end: int) -> Lease:
        lease = Lease(next(self._ids), start, end, self._cache.pin(sequence, start, end))
        self._open[lease.id] = _Open(lease, owner)
        return lease

    def count(self, id: int) -> None:
        """From now on, a lease counts against its owner's share."""
        if not (entry := self._open[id]).counted:
            entry.counted = True
            self._counted[entry.owner] += 1
            for group, blocks in entry.lease.block_ids.items():
                self._pinned[entry.owner, group].update(blocks)

    def close_after(self, lease: Lease, futures: abc.Sequence[Future[None]]) -> None:
        def report(future: Future[None]) -> None:
            self._reports.put((lease.id, future))
            self._wake()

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
        entry = self._open.pop(id)
        self._cache.unpin(entry.lease.block_ids)
        if entry.counted:
            self._counted[entry.owner] -= 1
            for group, blocks in entry.lease.block_ids.items():
                self._pinned[entry.owner, group] -= Counter(blocks)
