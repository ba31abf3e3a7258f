"""`--max-queued-requests`."""

from collections.abc import Iterator
from contextlib import contextmanager

from hookspecs import Config, RequestError


class QueueLimit:
    """Each choice of an HTTP call holds one until the call ends."""

    def __init__(self, config: Config) -> None:
        self._all = self._free = config.max_num_seqs + config.max_queued_requests

    @contextmanager
    def take(self, count: int) -> Iterator[None]:
        limit = f"{self._all} at once, by --max-num-seqs and --max-queued-requests"
        if count > self._all:
            raise RequestError(f"this asks for {count} choices, and the server takes {limit}", "n")
        if count > self._free:
            raise RequestError(f"the queue is full: the server takes {limit}", status=429)
        self._free -= count
        try:
            yield
        finally:
            self._free += count
