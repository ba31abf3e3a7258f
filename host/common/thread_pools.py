"""Threads for work whose cost a client chooses."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class SizedPools:
    """Large jobs share one thread, so they do not block small ones or multiply memory use."""

    def __init__(self, large_from: int, stack_bytes: int = 0) -> None:
        self._stack_bytes = stack_bytes
        self._large_from = large_from
        self._small = ThreadPoolExecutor(4)
        self._large = ThreadPoolExecutor(1)

    def submit(self, size: int, job: Callable[[], T]) -> Future[T]:
        usual = threading.stack_size(self._stack_bytes)  # A pool starts its threads on demand.
        try:
            return (self._small if size < self._large_from else self._large).submit(job)
        finally:
            threading.stack_size(usual)
