"""Threads for work whose cost a client chooses."""

import threading
from bisect import bisect
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from queue import PriorityQueue
from typing import TypeVar

T = TypeVar("T")

MEDIUM_SHARE = 8


class SizedPools:
    """Jobs queue only behind others of their size. Large ones share a thread, to bound memory."""

    def __init__(self, large_from: int) -> None:
        self._bounds = large_from // MEDIUM_SHARE, large_from
        self._pools = [ThreadPoolExecutor(threads) for threads in (4, 2, 1)]

    def submit(self, size: int, job: Callable[[], T]) -> Future[T]:
        return self._pools[bisect(self._bounds, size)].submit(job)


class DeepPool:
    """Threads with a stack of a chosen size. They take the smallest job first."""

    _resizing = threading.Lock()  # The size of new stacks is a setting of the process.

    def __init__(
        self, threads: int, stack_bytes: int, initializer: Callable[[], object] | None = None
    ) -> None:
        self._stack_bytes = stack_bytes
        self._pool = ThreadPoolExecutor(threads, initializer=initializer)
        self._jobs: PriorityQueue[tuple[int, int, Callable[[], None]]] = PriorityQueue()
        self._order = count()

    def run(self, size: int, job: Callable[[], None]) -> None:
        with self._resizing:
            self._jobs.put((size, next(self._order), job))
            usual = threading.stack_size(self._stack_bytes)  # A pool starts its threads on demand.
            try:
                self._pool.submit(lambda: self._jobs.get()[-1]())
            finally:
                threading.stack_size(usual)
