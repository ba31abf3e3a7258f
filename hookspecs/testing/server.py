"""A real `host serve`, in a subprocess."""

import argparse
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx
import psutil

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


def free_port(run: int = 1) -> int:
    """The first of `run` free ports in a row. They lie below those that the kernel hands out."""
    while True:
        first = random.SystemRandom().randrange(10_000, 30_000)
        with suppress(OSError):
            for port in range(first, first + run):
                socket.create_server(("127.0.0.1", port)).close()
            return first


def _value_of(flag: str, flags: Sequence[str]) -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(flag, dest="value", nargs="?")
    value: str | None = parser.parse_known_args(flags)[0].value
    return value


class Server:
    """Serves `model` on a free loopback port, until `stop` or the end of a `with` block.

    Results on a GPU depend on the batch, so it sees none unless `--device` is among the flags, or
    `env` sets `CUDA_VISIBLE_DEVICES`.

    `prefix` is a command that runs the server, such as `taskset` or `ip netns exec`.
    """

    def __init__(
        self,
        model: str | Path,
        *flags: str,
        env: Mapping[str, str] | None = None,
        prefix: Sequence[str] = (),
    ) -> None:
        # Not `--device=cpu`, which a plugin that replaces the engine may refuse.
        gpus = {} if _value_of("--device", flags) else {"CUDA_VISIBLE_DEVICES": ""}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (It lives as long as this object.)
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", "host", "serve", str(model), "--port", "0", *flags],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env={**os.environ, **gpus, **(env or {})},
        )
        try:
            self.url = wait_until(self._announced_url)
        except BaseException:
            self.stop()
            raise
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE_SECONDS, trust_env=False)
        if key := _value_of("--api-key", flags):
            self.http.headers["Authorization"] = f"Bearer {key}"

    @property
    def log(self) -> str:
        """All that the server has printed."""
        file = self._log.fileno()
        return os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace")

    @property
    def complaints(self) -> list[str]:
        """The log's lines that are not at level INFO."""
        return [line for line in self.log.splitlines() if not re.match(r"\S+ INFO ", line)]

    @property
    def ranks(self) -> list[psutil.Process]:
        """The processes of its ranks, in order."""
        children = psutil.Process(self.process.pid).children()
        return sorted(children, key=lambda child: (child.create_time(), child.pid))

    @contextmanager
    def stalled(self, rank: int = 0) -> Iterator[None]:
        """Freeze a rank's process for the length of a `with` block."""
        process = self.ranks[rank]
        process.suspend()
        try:
            wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
            yield
        finally:
            process.resume()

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
