"""A real `host serve`, in a subprocess."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx

from hookspecs.metrics import read_metric

T = TypeVar("T")

PATIENCE_SECONDS = 300


def wait_until(condition: Callable[[], T | None], seconds: float = PATIENCE_SECONDS) -> T:
    """Poll until `condition` gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition did not hold within {seconds} s")
        time.sleep(0.02)
    return result


class Server:
    """Serves `model` on a free loopback port, until `stop` or the end of a `with` block.

    `prefix` is a command that runs the server, such as `taskset` or `ip netns exec`.
    """

    def __init__(
        self,
        model: str | Path,
        *flags: str,
        env: Mapping[str, str] | None = None,
        prefix: Sequence[str] = (),
    ) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (It lives as long as this object.)
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", "host", "serve", str(model), "--port", "0", *flags],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env={**os.environ, **(env or {})},
        )
        try:
            self.url = wait_until(self._announced_url)
        except BaseException:
            self.stop()
            raise
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE_SECONDS, trust_env=False)
        if "--api-key" in flags:
            self.http.headers["Authorization"] = f"Bearer {flags[flags.index('--api-key') + 1]}"

    @property
    def log(self) -> str:
        """All that the server has printed."""
        file = self._log.fileno()
        return os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace")

    def complete(self, prompt: object, **fields: object) -> Any:
        """The reply of `/v1/completions`, which must succeed."""
        response = self.http.post("/v1/completions", json={"prompt": prompt, **fields})
        if not response.is_success:
            raise AssertionError(f"status {response.status_code}: {response.text}")
        return response.json()

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples with this name, less its prefix, and these labels."""
        return read_metric(self.http.get("/metrics").raise_for_status().text, name, **labels)

    def stop(self) -> int:
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.http.close()
        self.stop()

    def _announced_url(self) -> str | None:
        if found := re.search(r"Serving .* at (http://\S+)", self.log):
            return found[1]
        if self.process.poll() is not None:
            raise RuntimeError(f"the server exited with {self.process.returncode}:\n{self.log}")
        return None
