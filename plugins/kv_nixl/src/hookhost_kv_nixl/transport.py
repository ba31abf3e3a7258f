"""A worker's half: claim the lease, read the blocks, and confirm the lease."""

import os
import threading
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Future

import numpy as np
import torch
from msgspec import msgpack
from torch import Tensor

from hookhost_kv_nixl import wire
from hookhost_kv_nixl.agents import Owner, Reader
from hookhost_kv_nixl.channel import Conversation
from hookhost_kv_nixl.options import NixlOptions
from hookhost_kv_nixl.pieces import merge, plan
from hookspecs import CacheLayout, KVTransport, Lease, Shard, WorkerContext

SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 5)


class Transport(KVTransport):
    def __init__(
        self,
        options: NixlOptions,
        worker: WorkerContext,
        layout: CacheLayout,
        caches: Mapping[str, Tensor],
        shards: Mapping[str, Shard],
    ) -> None:
        addresses = [address for address in (options.side_channel, *options.peers) if address]
        if addresses and all(address.is_loopback for address in addresses):
            os.environ.setdefault("UCX_NET_DEVICES", "lo")  # Else UCX listens on every interface.
        self._owner = Owner(caches, shards) if options.side_channel else None
        threads = options.nixl_num_threads
        self._reader = Reader(caches, shards, threads) if options.peers else None
        self._timeout = options.nixl_read_timeout
        self._rank = worker.rank
        self._device = worker.device
        self._layout = layout

        histogram = worker.metrics.histogram
        self._seconds = histogram("nixl_xfer_time_seconds", "Of each read, in all.", SECONDS)
        self._posting = histogram("nixl_post_time_seconds", "To post each read.", SECONDS)
        sizes, counts = [4**n for n in range(6, 18)], [4**n for n in range(8)]
        self._bytes = histogram("nixl_bytes_transferred", "Of each read.", sizes)
        self._descriptors = histogram("nixl_num_descriptors", "Of each read.", counts)

    def handshake(self) -> bytes:
        return msgpack.encode(self._owner.endpoint) if self._owner else b""

    def load(self, lease: Lease, ticket: bytes) -> Future[None]:
        future: Future[None] = Future()

        def run() -> None:
            try:
                self._load(lease, msgpack.decode(ticket, type=wire.Ticket))
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(None)

        threading.Thread(target=run, daemon=True).start()  # Posting can block for the whole copy.
        return future

    def _load(self, lease: Lease, ticket: wire.Ticket) -> None:
        assert self._reader
        if self._device.type == "cuda":  # UCX copies in the calling thread's CUDA context.
            torch.cuda.set_device(self._device)
        with Conversation(ticket.peer, self._timeout) as peer:
            grant = peer.ask(ticket.claim, wire.Grant)
            reads = self._plan(lease, grant, self._reader.regions)
            timings = [
                self._reader.read((ticket.peer, rank), grant.endpoints[rank], pieces)
                for rank, pieces in reads.items()
            ]
            confirm = wire.Confirm(ticket.claim.engine_id, ticket.claim.token, grant.hold)
            peer.ask(confirm, wire.Confirmed)
        self._seconds.observe(sum(timing.seconds for timing in timings))
        self._posting.observe(sum(timing.post_seconds for timing in timings))
        self._bytes.observe(sum(int(pieces[:, 2].sum()) for pieces in reads.values()))
        self._descriptors.observe(sum(map(len, reads.values())))

    def _plan(
        self, lease: Lease, grant: wire.Grant, regions: Mapping[str, wire.Region]
    ) -> dict[int, np.ndarray]:
        """The pieces to read, by the peer's rank."""
        first = lease.start_token // self._layout.tokens_per_block
        reads = defaultdict(list)
        for group in self._layout.groups:
            ours = lease.block_ids[group.name]
            theirs = grant.block_ids[group.name][first if group.kind == "attention" else 0 :]
            blocks = list(zip(ours, theirs[: len(ours)], strict=True))
            remote = [endpoint.regions[group.name] for endpoint in grant.endpoints]
            for rank, pieces in plan(self._rank, regions[group.name], remote, blocks):
                reads[rank].append(pieces)
        return {rank: merge(np.concatenate(pieces)) for rank, pieces in reads.items()}
