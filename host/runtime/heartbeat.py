"""When each rank last made progress, in a file that rank 0 and the API process both map."""

import mmap
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

BEAT_SECONDS = 0.25
"""The interval between an idle rank's heartbeats."""
HEARTBEAT_FILE = "heartbeat"
TIME_BYTES = 8


def beat_on_progress(progress: Callable[[], int], beat: Callable[[], object]) -> None:
    """Beat from a thread whenever `progress` has changed, so that a long step is not stuck."""

    def watch() -> None:
        seen = progress()
        while True:
            time.sleep(BEAT_SECONDS)
            if seen != (seen := progress()):
                beat()

    threading.Thread(target=watch, daemon=True).start()


class Heartbeat:
    """Reading it does not involve the engine, so it works even when the engine is stuck."""

    def __init__(self, runtime_dir: Path, ranks: int) -> None:
        # A time for each rank, and the end of the current grace period.
        size = TIME_BYTES * (ranks + 1)
        with (runtime_dir / HEARTBEAT_FILE).open("a+b") as file:
            os.posix_fallocate(file.fileno(), 0, size)
            self._times = memoryview(mmap.mmap(file.fileno(), size)).cast("d")

    def beat(self, rank: int = 0) -> None:
        self._times[rank] = time.monotonic()

    @contextmanager
    def excused(self, seconds: float) -> Iterator[None]:
        """For work with its own timeout: ignore missed heartbeats until it ends or times out."""
        self._times[-1] = time.monotonic() + seconds
        try:
            yield
        finally:
            self._times[-1] = time.monotonic()

    def silences(self) -> list[float]:
        """Seconds since each rank's last heartbeat."""
        *beats, excuse = self._times.tolist()
        return [time.monotonic() - max(beat, excuse) for beat in beats]
