"""Prints this machine's limits as JSON. `host bench` runs it, since it does not import torch."""

import json
import time
from collections.abc import Callable

import torch

from host.common import machine
from host.ops import native
from host.ops.memory import lazy_zeros

READ_BYTES = 512 << 20
"""Beyond the caches of nearly every processor."""
STEPS, TRIES = 2_000_000, 15


def _best_rate(work: Callable[[], float]) -> float:
    rates = []
    for _ in range(TRIES):
        began = time.perf_counter()
        rates.append(work() / (time.perf_counter() - began))
    return max(rates)


def main() -> None:
    threads = machine.usable_cores()
    ops = native.NativeOps(native.best_variant(), threads)
    memory = lazy_zeros((READ_BYTES // 4,), torch.float32).fill_(1)
    limits = {
        "threads": threads,
        "bytes_per_second": _best_rate(lambda: ops.kernels.probe_reads(memory)),
        "float_operations": _best_rate(lambda: ops.kernels.probe_products(STEPS, False)),
        "int8_operations": _best_rate(lambda: ops.kernels.probe_products(STEPS, True)),
    }
    print(json.dumps(limits))


if __name__ == "__main__":
    main()
