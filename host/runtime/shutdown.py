"""Ends a rank's process: when its parent says so or dies, or on a failure in any thread."""

import ctypes
import logging
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import NoReturn

from host.common.deadline import Abandoned, within
from host.common.validation import sendable
from host.runtime.messages import CLEANING_UP, DRAINING, FAILURE_FILE, HURRY, TEARDOWN_SECONDS

logger = logging.getLogger(__name__)

STUCK_SECONDS, HURRIED_SECONDS = 3.0, 0.2
"""How long the main thread has to notice a stop, before the teardown goes on without it."""
CLEANUP_SECONDS = 5.0
PR_SET_PDEATHSIG = 1
SIGNALS = signal.SIGTERM, signal.SIGINT
DRAIN_NOTICE_SECONDS = 2.0
"""A supervisor may signal every process. So a signal stops a rank only if no drain follows."""
CLEANUP_FAILURE_FILE = "cleanup-failure"
"""In the runtime folder. The parent reads it once every rank has exited."""

_in_cleanup = ContextVar("in_cleanup", default=False)


class Stop(BaseException):
    """Unwinds the main thread. Plugins' `except Exception` does not catch it."""


def _leave_signals() -> None:
    """Restore the default in a forked child, or a plugin's SIGTERM would not end that child."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def _clean_up(cleanup: Callable[[], object]) -> None:
    _in_cleanup.set(True)  # Each has a thread of its own.
    cleanup()


class Shutdown:
    def __init__(self, runtime_dir: Path) -> None:
        self.stopping = False
        self.interruptible = True
        self.interrupted = False
        """Whether a signal has raised `Stop`, which native code may turn into another error."""
        self.farewells: list[Callable[[str | None], None]] = []
        """Told first, with the failure if there is one, so that all ranks clean up together."""
        self._runtime_dir = runtime_dir
        self._failure: str | None = None
        self._cleanups: list[tuple[str, Callable[[], object]]] = []
        self._draining = threading.Event()
        self._finishing = threading.Lock()
        # Plugins' subprocesses inherit standard input, and must not read the parent's orders.
        self._lifeline = os.dup(0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for number in SIGNALS:
            signal.signal(number, self._interrupt)
        # A suspended process would not see its lifeline close.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGCONT))
        sys.unraisablehook = self._on_unraisable
        os.register_at_fork(after_in_child=_leave_signals)
        threading.Thread(target=self._supervise, daemon=True).start()

    def defer(self, what: str, cleanup: Callable[[], object]) -> None:
        self._cleanups.append((what, cleanup))

    def stop(self) -> None:
        self.stopping = True
        threading.Thread(target=self._stop, daemon=True).start()

    def fail(self, reason: str) -> None:
        if _in_cleanup.get():
            self._write_once(CLEANUP_FAILURE_FILE, sendable(reason))
        elif not self.stopping:  # Errors that the teardown causes are not failures.
            self.record_failure(reason)
            self.stop()

    def record_failure(self, reason: str) -> None:
        """Leave the first reason for the parent, which watches this file."""
        self._failure = self._failure or sendable(reason)
        self._write_once(FAILURE_FILE, self._failure)

    @contextmanager
    def shield(self) -> Iterator[None]:
        """Delay a stop, since a rank that left mid-step would leave the others in a collective."""
        self.interruptible = False
        try:
            yield
        finally:
            self.interruptible = True
        if self.stopping:
            raise Stop

    def finish(self) -> NoReturn:
        """Clean up, the last deferred first, and exit. A second caller waits for the exit."""
        self._finishing.acquire()
        self._reach_parent()
        deadline = time.monotonic() + TEARDOWN_SECONDS
        for farewell in self.farewells:
            self.defer("a message to another rank", partial(farewell, self._failure))
        while self._cleanups:
            what, cleanup = self._cleanups.pop()
            # However many hang, those after them have some time left.
            seconds = min(CLEANUP_SECONDS, max(deadline - time.monotonic(), 0.1) / 2)
            try:
                within(seconds, partial(_clean_up, cleanup))
            except Abandoned:
                logger.error("Abandoned %s after %.1f s", what, seconds)
        if not self._reach_parent():  # Else the parent does it.
            shutil.rmtree(self._runtime_dir, ignore_errors=True)
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(int(bool(self._failure)))  # A plugin's threads must not keep the process alive.

    def _write_once(self, name: str, reason: str) -> None:
        with suppress(OSError), (self._runtime_dir / name).open("xb") as file:
            file.write(reason.encode())

    def _reach_parent(self) -> bool:
        with suppress(OSError):
            return bool(os.write(self._lifeline, CLEANING_UP))
        return False

    def _interrupt(self, number: int, _: object) -> None:
        if not self.stopping:
            threading.Thread(target=self._heed, args=[number], daemon=True).start()
        elif self.interruptible:
            self.interruptible, self.interrupted = False, True
            raise Stop

    def _on_unraisable(self, failure: "sys.UnraisableHookArgs") -> None:
        """Python drops a `Stop` that lands in a finalizer. `_stop` then finishes without it."""
        if failure.exc_type is not Stop:
            sys.__unraisablehook__(failure)

    def _heed(self, number: int) -> None:
        if not self._draining.wait(DRAIN_NOTICE_SECONDS):
            self.fail(f"it got {signal.Signals(number).name}")

    def _stop(self, patience: float = STUCK_SECONDS) -> NoReturn:
        self.stopping = True
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        time.sleep(patience)  # It may be in a call that no signal interrupts.
        self.finish()

    def _supervise(self) -> None:
        with suppress(OSError):
            while order := os.read(self._lifeline, 1):
                if order == DRAINING:
                    self._draining.set()
                elif order == HURRY:
                    self._stop(HURRIED_SECONDS)
                else:
                    self.stop()
        self._stop()
