"""Ends the engine's process: on SIGTERM, on a failure in any thread, or when its parent dies."""

import os
import shutil
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from host.engine.messages import FAILURE_FILE, TEARDOWN_SECONDS


class Stop(BaseException):
    """Unwinds the main thread. Plugins' `except Exception` does not catch it."""


class Lifetime:
    def __init__(self, runtime_dir: Path) -> None:
        self._runtime_dir = runtime_dir
        self._stopping = self._failed = self._orphaned = False
        # Plugins' subprocesses inherit standard input, and must not read from the parent's pipe.
        lifeline = os.dup(0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        signal.signal(signal.SIGTERM, self._interrupt)
        threading.Thread(target=self._watch_parent, args=[lifeline], daemon=True).start()

    def fail(self, reason: str) -> None:
        self.record_failure(reason)
        threading.Thread(target=self._stop, daemon=True).start()

    def record_failure(self, reason: str) -> None:
        """Leave the first reason for the parent, which reads it once this process is gone."""
        self._failed = True
        with suppress(OSError), (self._runtime_dir / FAILURE_FILE).open("xb") as file:
            file.write(reason.encode(errors="replace"))

    def begin_teardown(self) -> None:
        """From here on no signal interrupts the main thread, but a deadline ends the process."""
        if not self._stopping:
            self._stopping = True
            threading.Thread(target=self._enforce_deadline, daemon=True).start()

    def exit(self) -> NoReturn:
        if self._orphaned:
            shutil.rmtree(self._runtime_dir, ignore_errors=True)
        os._exit(int(self._failed))  # A plugin's threads must not keep the process alive.

    def _interrupt(self, *_: object) -> None:
        if not self._stopping:
            self.begin_teardown()
            raise Stop

    def _watch_parent(self, lifeline: int) -> None:
        os.read(lifeline, 1)
        self._orphaned = True
        self._stop()

    def _stop(self) -> NoReturn:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        self._enforce_deadline()  # The main thread may be stuck where no signal reaches it.

    def _enforce_deadline(self) -> NoReturn:
        time.sleep(TEARDOWN_SECONDS)
        self.record_failure(f"it did not stop within {TEARDOWN_SECONDS:g} s")
        self.exit()
