"""Starts and stops the engine's process, from the outside."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from host.engine.messages import FAILURE_FILE, TEARDOWN_SECONDS, Launch


class RankProcesses:
    def __init__(self, launch: Launch) -> None:
        self.runtime_dir = Path(launch.runtime_dir)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "host.engine.process"],
            stdin=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for the parent, which stops things in order.
        )
        assert self._process.stdin
        self._lifeline = self._process.stdin
        self._lifeline.write(msgspec.msgpack.encode(launch).hex().encode() + b"\n")
        self._lifeline.flush()

    def wait(self) -> str:
        """Block until the process ends, and say why it did."""
        status = self._process.wait()
        with suppress(OSError):
            return (self.runtime_dir / FAILURE_FILE).read_text("utf-8")
        if status < 0:
            return f"its process got signal {-status} ({signal.strsignal(-status)})"
        return f"its process exited with status {status}"

    def close(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(TEARDOWN_SECONDS + 1)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._lifeline.close()
