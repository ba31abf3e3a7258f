"""NIXL agents, built on its bindings: the public wrapper's progress thread never sleeps.

A rank has two. The owner's progress thread serves reads. The reader is polled instead, because a
progress thread beside posting threads spins for ever once they have been used.
"""

import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
from nixl import _bindings as nixl
from torch import Tensor

from hookhost_kv_nixl.wire import Endpoint, Region
from hookspecs import Shard

PROGRESS_DELAY_MICROSECONDS = 100_000
SHORTEST_POLL_SECONDS, LONGEST_POLL_SECONDS = 0.0001, 0.05

Caches = Mapping[str, Tensor]
Shards = Mapping[str, Shard]


class Timing(NamedTuple):
    post_seconds: float
    seconds: float


def _segment(gpu: int | None) -> object:
    return nixl.DRAM_SEG if gpu is None else nixl.VRAM_SEG


class Agent:
    def __init__(self, caches: Caches, shards: Shards, progress: bool, threads: int) -> None:
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.useListenThread = progress, False
        config.pthrDelay, config.syncMode = PROGRESS_DELAY_MICROSECONDS, nixl.NIXL_THREAD_SYNC_RW
        self._name = uuid.uuid4().hex  # Peers refuse a name that they knew before a restart.
        self._agent = nixl.nixlAgent(self._name, config)
        self._agent.createBackend("UCX", {"num_threads": str(threads)} if threads else {})
        self._caches = caches
        self.regions = {
            name: Region(cache.data_ptr(), cache[0].nbytes, cache.device.index, shards[name])
            for name, cache in caches.items()
        }
        for cache in caches.values():
            whole = cache.data_ptr(), cache.nbytes, cache.device.index or 0, ""
            self._agent.registerMem(nixl.nixlRegDList(_segment(cache.device.index), [whole]), [])


class Owner(Agent):
    def __init__(self, caches: Caches, shards: Shards) -> None:
        super().__init__(caches, shards, progress=True, threads=0)
        self.endpoint = Endpoint(self._name, self._agent.getLocalMD(), self.regions)


class Reader(Agent):
    def __init__(self, caches: Caches, shards: Shards, threads: int) -> None:
        super().__init__(caches, shards, progress=False, threads=threads)
        self._latest: dict[object, str] = {}
        self._reads: Counter[str] = Counter()
        self._lock = threading.Lock()

    def read(self, peer: object, remote: Endpoint, pieces: np.ndarray) -> Timing:
        """Returns or raises only once no more bytes can land, however long the peer stalls."""
        began = time.perf_counter()
        with self._knowing(peer, remote):
            table = pieces.astype(np.uint64)
            sides = _side(table, 0, self.regions), _side(table, 1, remote.regions)
            handle = self._agent.createXferReq(nixl.NIXL_READ, *sides, remote.agent, "", [])
            try:
                status = self._agent.postXferReq(handle, "")
                posted = time.perf_counter()
                while status == nixl.NIXL_IN_PROG:
                    patience = (time.perf_counter() - posted) / 500
                    time.sleep(min(max(patience, SHORTEST_POLL_SECONDS), LONGEST_POLL_SECONDS))
                    status = self._agent.getXferStatus(handle)
            finally:
                self._agent.releaseXferReq(handle)
        if status != nixl.NIXL_SUCCESS:
            raise OSError(f"the read ended with {status}")
        return Timing(posted - began, time.perf_counter() - began)

    @contextmanager
    def _knowing(self, peer: object, remote: Endpoint) -> Iterator[None]:
        with self._lock:
            self._latest[peer] = remote.agent
            for name, reads in list(self._reads.items()):
                if not reads and name not in self._latest.values():  # From before a restart.
                    del self._reads[name]
                    with suppress(nixl.nixlNotFoundError):
                        self._agent.invalidateRemoteMD(name)
            # Each time, since NIXL forgets an agent when a connection breaks.
            self._agent.loadRemoteMD(remote.metadata)
            self._reads[remote.agent] += 1
        try:
            yield
        finally:
            with self._lock:
                self._reads[remote.agent] -= 1


def _side(table: np.ndarray, column: int, regions: Mapping[str, Region]) -> object:
    gpu = next(iter(regions.values())).gpu
    devices = np.full(len(table), gpu or 0, np.uint64)
    return nixl.nixlXferDList(_segment(gpu), np.stack([table[:, column], table[:, 2], devices], 1))
