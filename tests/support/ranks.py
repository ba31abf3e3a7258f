"""Threads that stand in for the ranks' processes, which makes room for every family."""

import threading
from concurrent.futures import ThreadPoolExecutor

from host.models.parallel import Ranks


def on_ranks(size, function):
    """What `function` gives for each rank's `Ranks`. They take turns, for Triton's interpreter."""
    barrier, turn, table = threading.Barrier(size, timeout=120), threading.Lock(), [None] * size

    def wait():
        turn.release()
        try:
            barrier.wait()
        finally:
            turn.acquire()

    def run(rank):
        def gather(tensor):
            table[rank] = tensor
            wait()
            everyone = [one.clone() for one in table]
            wait()
            return everyone

        with turn:
            return function(Ranks(rank, size, gather))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))
