"""Starts and stops this machine's ranks, from the outside."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from pathlib import Path
from threading import Thread

import msgspec

from host.engine.messages import FAILURE_FILE, TEARDOWN_SECONDS, Launch
from host.settings import Settings

KILL_SECONDS = TEARDOWN_SECONDS + 5


def _start(launch: Launch) -> subprocess.Popen[bytes]:
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "host.engine.process"],
        stdin=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Ctrl-C is for the parent, which stops things in order.
    )
    assert process.stdin
    process.stdin.write(msgspec.msgpack.encode(launch).hex().encode() + b"\n")
    process.stdin.flush()
    return process


class RankProcesses:
    def __init__(self, settings: Settings, model_dir: Path, runtime_dir: Path) -> None:
        self.runtime_dir = runtime_dir
        self.ended: Future[str | None] = Future()
        """Set once a process has ended: to the reason, or to None if it was only told to stop."""
        config = settings.config
        self._alone = config.tensor_parallel_size == 1
        count = config.tensor_parallel_size // config.nnodes
        self._processes = {
            rank: _start(Launch(settings, str(model_dir), str(runtime_dir), rank))
            for rank in range(config.node_rank * count, (config.node_rank + 1) * count)
        }
        for rank in self._processes:
            Thread(target=self._watch, args=[rank], daemon=True).start()

    def close(self) -> None:
        deadline = time.monotonic() + KILL_SECONDS
        for process in self._processes.values():
            process.terminate()
        for process in self._processes.values():
            assert process.stdin
            while process.returncode is None:
                # A further Ctrl-C must not cut the plugins' clean-up short.
                with suppress(KeyboardInterrupt):
                    try:
                        process.wait(deadline - time.monotonic())
                    except subprocess.TimeoutExpired:
                        process.kill()
            process.stdin.close()

    def _watch(self, rank: int) -> None:
        status = self._processes[rank].wait()
        who = "its process" if self._alone else f"rank {rank}"
        reason = f"{who} exited with status {status}" if status else None
        if status < 0:
            reason = f"{who} got signal {-status} ({signal.strsignal(-status)})"
        with suppress(OSError):
            reason = (self.runtime_dir / FAILURE_FILE).read_text("utf-8") or reason
        with suppress(InvalidStateError):
            self.ended.set_result(reason)
