"""The I/O thread. If the disk hangs, only the job that it hangs in keeps its blocks."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class DiskThread:
    """It works in order, so a load finds what an earlier export has saved."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._pool = ThreadPoolExecutor(1, "kv-disk")
        self._lock = threading.Lock()
        self._waiting: set[Future[None]] = set()
        self._running: Future[None] | None = None
        self._stuck = False

    def submit(self, job: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        with self._lock:
            if self._stuck:
                future.set_exception(self._error())
            else:
                self._waiting.add(future)
                self._pool.submit(self._run, job, future)
        return future

    def shutdown(self) -> None:
        self._pool.shutdown(wait=not self._stuck)

    def _run(self, job: Callable[[], None], future: Future[None]) -> None:
        with self._lock:
            if future not in self._waiting:
                return
            self._waiting.remove(future)
            self._running = future
        alarm = threading.Timer(self._timeout, self._fail_the_rest, [future])
        alarm.daemon = True
        alarm.start()
        error = None
        try:
            job()
        except Exception as failure:
            error = failure
        alarm.cancel()
        with self._lock:
            self._running, self._stuck = None, False
        if error:
            future.set_exception(error)
        else:
            future.set_result(None)

    def _fail_the_rest(self, late: Future[None]) -> None:
        with self._lock:
            if self._running is late:
                self._stuck = True
                while self._waiting:
                    self._waiting.pop().set_exception(self._error())

    def _error(self) -> TimeoutError:
        return TimeoutError(f"the disk has been stuck for over {self._timeout:g} s")
