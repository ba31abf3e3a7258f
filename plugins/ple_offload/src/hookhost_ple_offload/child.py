"""The table process that a server starts for itself: `main` runs in it, and `Child` outside."""

import ctypes
import logging
import os
import select
import signal
import subprocess
import sys
import threading
from contextlib import suppress

from msgspec import json

from hookhost_ple_offload import wire
from hookhost_ple_offload.faults import Fault, inject
from hookhost_ple_offload.server import TableServer, log_memory, start_logging

logger = logging.getLogger(__name__)

PR_SET_PDEATHSIG = 1
STOP_SECONDS = 1.5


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
        """It prints an empty line once it listens, or else what went wrong."""
        if not select.select([self._output], [], [], seconds)[0]:
            raise TimeoutError("the table process did not start within --ple-startup-timeout")
        if (line := self._output.readline().decode(errors="replace")) != "\n":
            raise OSError(line.strip() or "the table process died")

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def stop(self) -> None:
        failed = self.failed  # The monitor sets it too, once the process has ended.
        urges = self._lifeline.close, self._process.kill
        for urge in urges[-1:] if failed else urges:  # Clients are waiting for the error.
            with suppress(OSError, subprocess.TimeoutExpired):
                urge()
                self._process.wait(STOP_SECONDS)
                break
        if self._process.returncode and not failed:
            logger.warning("The table process ended with status %s", self._process.returncode)


def _exit_when_asked(fault: Fault | None) -> None:
    os.read(0, 1)
    with suppress(Exception):
        inject(fault, "shutdown", None, log_memory)("at its end")
        os._exit(0)
    os._exit(1)


def main() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # It works on a stuck process too.
    for number in signal.SIGTERM, signal.SIGINT:  # Its server needs it while requests drain.
        signal.signal(number, signal.SIG_IGN)
    start_logging()
    try:
        if not select.select([0], [], [], float(sys.argv[1]))[0]:
            raise TimeoutError("the table process got no configuration in time")
        setup = json.decode(sys.stdin.buffer.readline(), type=wire.Setup)
        threading.Thread(target=_exit_when_asked, args=[setup.fault], daemon=True).start()
        server = inject(setup.fault, "config", None, TableServer)(setup, True)
        server.run(lambda: print(flush=True))
    except Exception as error:
        print(f"{type(error).__name__}: {' '.join(str(error).split())}", flush=True)
        os._exit(1)


if __name__ == "__main__":
    main()
