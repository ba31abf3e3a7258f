"""Compares servers' start-up time, idle CPU and peak memory, on Linux.

Usage: python benchmarks/footprint.py PORT 'COMMAND' ['COMMAND' ...]

Each command must serve OpenAI's API on 127.0.0.1:PORT. They run one at a time, in three rounds.
The variable WORKLOADS chooses the load, which is A,B,C by default.
"""

import os
import shlex
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from hookspecs.testing import wait_until

ROUNDS = 3
WORKLOADS = os.environ.get("WORKLOADS", "A,B,C")
IDLE_SECONDS = 10
FIGURES = ("ready, s", "idle, % of a core", "peak, MiB")


def peak_mib(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def measure(command: str, url: str) -> tuple[float, float, float]:
    def healthy() -> bool:
        if server.poll() is not None:
            sys.exit(f"{command} exited with status {server.returncode}")
        with suppress(httpx.TransportError):
            return client.get("/health").is_success
        return False

    with httpx.Client(base_url=url) as client:
        began = time.perf_counter()
        server = psutil.Popen(shlex.split(command), stderr=subprocess.DEVNULL)
        try:
            wait_until(healthy)
            ready = time.perf_counter() - began
            bench = [
                sys.executable,
                "-m",
                "host",
                "bench",
                url,
                "--rounds=1",
                f"--workloads={WORKLOADS}",
            ]
            subprocess.run(bench, check=True, capture_output=True)
            family = [server, *server.children(recursive=True)]
            before = sum(sum(process.cpu_times()[:2]) for process in family)
            time.sleep(IDLE_SECONDS)
            idle = sum(sum(process.cpu_times()[:2]) for process in family) - before
            return ready, 100 * idle / IDLE_SECONDS, sum(map(peak_mib, family))
        finally:
            server.terminate()
            server.wait()


def main(port: str, *commands: str) -> None:
    rounds = [[measure(c, f"http://127.0.0.1:{port}") for c in commands] for _ in range(ROUNDS)]
    for command, samples in zip(commands, zip(*rounds, strict=True), strict=True):
        print(command)
        for name, values in zip(FIGURES, zip(*samples, strict=True), strict=True):
            middle, low, high = statistics.median(values), min(values), max(values)
            print(f"  {name}: {middle:.1f} ({low:.1f} to {high:.1f})")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
