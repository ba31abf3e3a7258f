"""A worker's half: copies blocks between the cache and this rank's files."""

from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import torch
from msgspec import msgpack

from hookhost_kv_disk.disk_thread import DiskThread
from hookhost_kv_disk.messages import Inventory, Ticket
from hookhost_kv_disk.store import BadFile, Store
from hookspecs import Lease, WorkerContext


class DiskTransport:
    def __init__(
        self,
        worker: WorkerContext,
        root: Path,
        caches: Mapping[str, torch.Tensor],
        timeout: float = 10,
    ) -> None:
        self._rows = {
            group: cache.view(len(cache), -1).view(torch.uint8)
            for group, cache in sorted(caches.items())
        }
        self._row_bytes = [rows.shape[1] for rows in self._rows.values()]
        self._store = Store(root, worker.rank, sum(self._row_bytes))
        worker.defer(self._store.close)
        self._thread = DiskThread(timeout)
        self._overdue: deque[str] = deque()  # Evictions whose saves never ran.
        worker.defer(self._thread.shutdown)

    def handshake(self) -> bytes:
        return msgpack.encode(Inventory(self._store.file_bytes, self._store.sizes()))

    def load(self, lease: Lease, ticket: bytes) -> Future[None]:
        return self._thread.submit(partial(self._load, lease, msgpack.decode(ticket, type=Ticket)))

    def export(self, lease: Lease, ticket: bytes) -> Future[None]:
        order = msgpack.decode(ticket, type=Ticket)
        future = self._thread.submit(partial(self._save, lease, order))
        future.add_done_callback(lambda _: self._overdue.extend(order.evict))
        return future

    def _load(self, lease: Lease, ticket: Ticket) -> None:
        first_error = None
        for index, key in enumerate(ticket.keys):
            try:
                block = torch.frombuffer(self._store.read(key), dtype=torch.uint8)
            except BadFile as error:
                # The others are checked too, so that one recompute mends them all.
                self._store.remove(key)
                first_error = first_error or error
                continue
            for row, part in zip(
                self._block(lease, index), block.split(self._row_bytes), strict=True
            ):
                row.copy_(part)
        if first_error:
            raise first_error

    def _save(self, lease: Lease, ticket: Ticket) -> None:
        self._store.restore_folder()
        while self._overdue:
            self._store.remove(self._overdue.pop())
        while ticket.evict:
            self._store.remove(ticket.evict.pop())
        for index, key in enumerate(ticket.keys):
            if not self._store.has(key):
                self._store.write(key, torch.cat(self._block(lease, index)).cpu().numpy().tobytes())
        for key in reversed(ticket.keys):
            self._store.mark_used(key)

    def _block(self, lease: Lease, index: int) -> list[torch.Tensor]:
        return [rows[lease.block_ids[group][index]] for group, rows in self._rows.items()]
