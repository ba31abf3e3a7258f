"""Starts and stops this machine's ranks, from the outside."""

import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Thread, current_thread, main_thread

import msgspec

from host.plugins.settings import Settings
from host.runtime.messages import DRAINING, FAILURE_FILE, HURRY, STOP, TEARDOWN_SECONDS, Launch
from host.runtime.shutdown import CLEANUP_FAILURE_FILE

KILL_SECONDS = TEARDOWN_SECONDS + 5
DEAF_SECONDS = 2.0
"""How long a rank has to start its clean-up after a second signal. Then it is killed."""
NOTICE_SECONDS = 1.0
"""How late a failure is noticed, if the rank is slow to exit."""
GLANCE_SECONDS = 0.02


@contextmanager
def _on_interrupt(action: Callable[[], None]) -> Iterator[None]:
    """In place of `KeyboardInterrupt`, which a burst of signals raises in its own handler too."""
    signals = (signal.SIGINT, signal.SIGTERM) if current_thread() is main_thread() else ()
    with ExitStack() as stack:
        for number in signals:
            if signal.getsignal(number) is signal.default_int_handler:
                stack.callback(signal.signal, number, signal.signal(number, lambda *_: action()))
        yield


class Rank:
    def __init__(self, launch: Launch) -> None:
        self.lifeline, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "host.runtime.process"],
                stdin=theirs.fileno(),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # The terminal's signals are for the parent.
            )
        self.send(msgspec.msgpack.encode(launch).hex().encode() + b"\n")

    def send(self, data: bytes) -> None:
        with suppress(OSError):  # It has ended, which its watcher reports.
            self.lifeline.sendall(data)

    def tell(self, order: bytes) -> None:
        self.send(order)
        self.process.send_signal(signal.SIGCONT)  # A suspended process would not hear it.

    @property
    def cleans_up(self) -> bool:
        with suppress(OSError):
            return bool(self.lifeline.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        return False


class RankProcesses:
    def __init__(self, settings: Settings, model_dir: Path, runtime_dir: Path) -> None:
        self.runtime_dir = runtime_dir
        self.ended: Future[str | None] = Future()
        """Set once a rank has failed or ended: to the reason, or to None if it was told to stop."""
        self.cleanup_failure: str | None = None
        """After `close`: what a plugin's clean-up gave to `fail`."""
        config = settings.config
        self._alone = config.tensor_parallel_size == 1
        count = config.tensor_parallel_size // config.nnodes
        self._give_up = math.inf
        self._ranks = {
            rank: Rank(Launch(settings, str(model_dir), str(runtime_dir), rank))
            for rank in range(config.node_rank * count, (config.node_rank + 1) * count)
        }
        for rank in self._ranks:
            Thread(target=self._watch, args=[rank], daemon=True).start()
        Thread(target=self._watch_for_failure, daemon=True).start()

    def announce_drain(self) -> None:
        """Tell the ranks to keep running during a drain, since they may have had the signal too."""
        for rank in self._ranks.values():
            rank.send(DRAINING)

    def hurry(self) -> None:
        """Stop without waiting for a step. No clean-up that has begun is cut short."""
        self._give_up = min(self._give_up, time.monotonic() + DEAF_SECONDS)
        for rank in self._ranks.values():
            rank.tell(HURRY)

    def close(self) -> None:
        deadline = time.monotonic() + KILL_SECONDS
        with _on_interrupt(self.hurry):
            for rank in self._ranks.values():
                rank.tell(STOP)
            for rank in self._ranks.values():
                while rank.process.poll() is None:
                    now = time.monotonic()
                    if now > deadline or (now > self._give_up and not rank.cleans_up):
                        rank.process.kill()
                    time.sleep(GLANCE_SECONDS)
                rank.lifeline.close()
        self.cleanup_failure = self._recorded_failure(CLEANUP_FAILURE_FILE)

    def _watch(self, rank: int) -> None:
        status = self._ranks[rank].process.wait()
        who = "its process" if self._alone else f"rank {rank}"
        reason = f"{who} exited with status {status}" if status else None
        if status < 0:
            reason = f"{who} got signal {-status} ({signal.strsignal(-status)})"
        # A kill is the cause of whatever the other ranks have recorded since.
        self._end(reason if status == -signal.SIGKILL else self._recorded_failure() or reason)

    def _watch_for_failure(self) -> None:
        """Clients must not wait for their errors until every clean-up has ended."""
        while not wait([self.ended], NOTICE_SECONDS).done:
            if failure := self._recorded_failure():
                self._end(failure)

    def _recorded_failure(self, name: str = FAILURE_FILE) -> str | None:
        with suppress(OSError):
            return (self.runtime_dir / name).read_text("utf-8", "replace")
        return None

    def _end(self, reason: str | None) -> None:
        with suppress(InvalidStateError):
            self.ended.set_result(reason)
