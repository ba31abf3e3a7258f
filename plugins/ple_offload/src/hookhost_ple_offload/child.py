"""The table process that a server starts for itself: `main` runs in it, and `Child` outside."""

import ctypes
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec import json

from hookhost_ple_offload import wire
from hookhost_ple_offload.faults import Fault, inject
from hookhost_ple_offload.server import TableServer, shut_down, start_logging

PR_SET_PDEATHSIG = 1
STOP_SECONDS, EXIT_SECONDS = 3.0, 1.5
"""Together they fit in the 5 seconds that the host gives a clean-up."""


class Child:
    def __init__(self, setup: wire.Setup, timeout: float) -> None:
        self.failed = False
        small = {"CUDA_VISIBLE_DEVICES": "", "OPENBLAS_NUM_THREADS": "1"}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(timeout)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | small,
        )
        assert self._process.stdin and self._process.stdout
        self._lifeline, self._output = self._process.stdin, self._process.stdout
        with suppress(OSError):  # Then it has died, which `await_ready` reports.
            self._lifeline.write(json.encode(setup) + b"\n")
            self._lifeline.flush()

    def await_ready(self, seconds: float) -> None:
        self._await_success(seconds, "start within --ple-startup-timeout")

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def stop(self) -> None:
        """Raises `OSError` unless it ends cleanly.

        That goes by its word, since a process that frees a large table is slow to exit.
        """
        if self.failed:  # Clients are waiting for the error.
            self._process.kill()
        with suppress(OSError):
            self._lifeline.close()
        try:
            self._await_success(STOP_SECONDS, f"stop within {STOP_SECONDS:g} s")
        finally:
            self._process.kill()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(EXIT_SECONDS)

    def _await_success(self, seconds: float, goal: str) -> None:
        """It prints an empty line once it listens and at its end, or else what went wrong."""
        if not select.select([self._output], [], [], seconds)[0]:
            raise TimeoutError(f"the table process did not {goal}")
        if not (line := self._output.readline().decode(errors="replace")):
            raise OSError("the table process died")
        if line != "\n":
            raise OSError(f"the table process failed: {line.strip()}")


@contextmanager
def _exiting() -> Iterator[None]:
    try:
        yield
        os._exit(0)
    except Exception as error:
        print(f"{type(error).__name__}: {' '.join(str(error).split())}", flush=True)
    finally:
        os._exit(1)


def _exit_when_asked(fault: Fault | None) -> None:
    os.read(0, 1)
    with _exiting():
        shut_down(fault)
        print(flush=True)


def main() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # It works on a stuck process too.
    for number in signal.SIGTERM, signal.SIGINT:  # Its server needs it while requests drain.
        signal.signal(number, signal.SIG_IGN)
    start_logging()
    with _exiting():
        if not select.select([0], [], [], float(sys.argv[1]))[0]:
            raise TimeoutError("the table process got no configuration in time")
        setup = json.decode(sys.stdin.buffer.readline(), type=wire.Setup)
        threading.Thread(target=_exit_when_asked, args=[setup.fault], daemon=True).start()
        server = inject(setup.fault, "config", None, TableServer)(setup, True)
        server.run(lambda: print(flush=True))


if __name__ == "__main__":
    main()
