"""The deltas of a call that its reader has not taken yet."""

import asyncio
from collections.abc import Callable

from host.frontend.choice import Delta

QUEUED_DELTAS = 256
DELTA_SIZE = 64
"""What a delta counts for, in logprobs."""


class Backlog:
    """A full queue holds back each choice that writes to it, and so in time parks that choice.

    That is too late for a call with many choices, or with prompt logprobs, whose first outputs
    alone could take gigabytes. So past a size, the whole call is parked until the queue is empty.
    """

    def __init__(self, park: Callable[[bool], None] | None, max_num_seqs: int) -> None:
        """Without `park`, it has no limit."""
        self._queue: asyncio.Queue[Delta | Exception] = asyncio.Queue(QUEUED_DELTAS if park else 0)
        self._park = park
        self._limit = DELTA_SIZE * (QUEUED_DELTAS + 2 * max_num_seqs)  # One step must fit.
        self._size = 0
        self._open = self._parked = False

    def open(self) -> None:
        """Call it once the reader can begin. Until then, parking could keep it from beginning."""
        self._open = True

    async def put(self, item: Delta | Exception) -> None:
        if self._open and self._size > self._limit:
            self._set_parked(True)
        self._size += _size(item)
        await self._queue.put(item)

    async def get(self) -> Delta | Exception:
        item = await self._queue.get()
        self._size -= _size(item)
        if not self._size:
            self._set_parked(False)
        return item

    def close(self) -> None:
        self._set_parked(False)

    def _set_parked(self, parked: bool) -> None:
        if self._park and parked != self._parked:
            self._parked = parked
            self._park(parked)


def _size(item: Delta | Exception) -> int:
    return DELTA_SIZE + (0 if isinstance(item, Exception) else item.num_logprobs)
