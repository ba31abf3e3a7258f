"""Threads that stand in for the ranks' processes, which makes room for every family."""

import threading
from concurrent.futures import ThreadPoolExecutor

from host.models.parallel import Ranks


def on_ranks(size, function):
    """What `function` gives for each rank's `Ranks`."""
    barrier, table = threading.Barrier(size, timeout=60), [None] * size

    def run(rank):
        def gather(tensor):
            table[rank] = tensor
            barrier.wait()
            everyone = [one.clone() for one in table]
            barrier.wait()
            return everyone

        return function(Ranks(rank, size, gather))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))
