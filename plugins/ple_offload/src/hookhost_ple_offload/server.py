"""The table process's work: a thread for each rank and table, so that none can hold up another."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil
import zmq
from msgspec import msgpack

from hookhost_ple_offload import wire
from hookhost_ple_offload.faults import Fault, inject
from hookhost_ple_offload.sources import Source
from hookhost_ple_offload.storage import DiskTable, RamTable, RowCache, Table
from hookspecs import ConfigError

logger = logging.getLogger(__name__)

FAREWELL_SECONDS = 10


def start_logging() -> None:
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s",
        datefmt="%Y-%m-%dT%H:%M:%S",
        level=logging.INFO,
    )


def log_memory(phase: str) -> None:
    logger.info(
        "The table process holds %d MiB %s", psutil.Process().memory_info().rss >> 20, phase
    )


def shut_down(fault: Fault | None) -> None:
    """The process's last act. The tables need no clean-up."""
    if garbled := inject(fault, "shutdown", None, log_memory)("at its end"):
        raise ValueError(garbled)


class TableServer:
    def __init__(self, setup: wire.Setup, loads_on_demand: bool) -> None:
        self._setup = setup
        self._loads_on_demand = loads_on_demand
        self._cache = RowCache(setup.cache_bytes)
        self._tables: dict[str, Table] = {}
        self._loading = threading.Lock()
        self.load = inject(setup.fault, "load", None, self._load)
        log_memory("at its start")

    def run(self, on_ready: Callable[[], object] = lambda: None) -> NoReturn:
        door = wire.new_socket(zmq.PULL)
        try:
            door.bind(f"ipc://{self._setup.socket}")
        except zmq.ZMQError as error:
            raise ConfigError(f"cannot listen on {self._setup.socket}: {error}") from None
        on_ready()
        while True:
            try:
                attach = msgpack.decode(door.recv(), type=wire.Attach)
            except (ValueError, RecursionError) as error:
                logger.warning("Ignored a message that is not an attachment: %.200s", error)
            else:
                threading.Thread(target=self._attend, args=[attach], daemon=True).start()

    def _load(self, source: Source) -> None:
        on_disk = self._setup.storage == "disk"
        self._tables[source.name] = DiskTable(source, self._cache) if on_disk else RamTable(source)
        log_memory(f"with {source.name} {'on disk' if on_disk else 'in RAM'}")

    def _find(self, theirs: Source) -> Table:
        """The same files pass at once. Others are read, and must hold the same bytes."""
        if not (table := self._tables.get(theirs.name)):
            raise ConfigError(f"it serves another model, which has no {theirs.name}")
        ours = table.source
        if ours.form != theirs.form or (
            ours.identity != theirs.identity
            and table.digest != DiskTable(theirs, self._cache).digest
        ):
            raise ConfigError(f"the fingerprint of its {theirs.name} differs from this model's")
        return table

    def _attend(self, attach: wire.Attach) -> None:
        """Until the rank goes away or fails. Its buffer is then unmapped."""
        link = wire.new_socket(zmq.PAIR)
        with (
            link,
            link.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED) as gone,
        ):
            phase = "load"
            try:
                link.connect(f"ipc://{attach.socket}")
                with self._loading:
                    if self._loads_on_demand and attach.source.name not in self._tables:
                        self.load(attach.source)
                link.send(msgpack.encode(wire.Passed(phase)))
                if gone not in zmq.select([link, gone], [], [])[0]:
                    link.recv()  # The rank has heard, and so names the right phase if we die.
                phase = "attach"
                table = inject(self._setup.fault, phase, attach.rank, self._find)(attach.source)
                fetch = inject(
                    self._setup.fault, "gather", attach.rank, Attachment(table, attach).fetch
                )
                link.send(msgpack.encode(wire.Passed(phase, os.getpid())))
                phase = "gather"
                while gone not in zmq.select([link, gone], [], [])[0]:
                    link.send(msgpack.encode(fetch(msgpack.decode(link.recv(), type=wire.Fetch))))
            except Exception as error:
                if not self._loads_on_demand:  # Else the server's own diagnostic is the only one.
                    logger.warning(
                        "Dropped a server's rank %d in phase %s: %.200r", attach.rank, phase, error
                    )
                with suppress(zmq.Again):  # There is no such socket.
                    link.send(msgpack.encode(wire.Failure(f"{error!s:.250}")), zmq.NOBLOCK)
                    gone.poll(1000 * FAREWELL_SECONDS)  # Let it hear why before it sees us leave.
            link.disable_monitor()


class Attachment:
    def __init__(self, table: Table, attach: wire.Attach) -> None:
        self._table = table
        self._step = 0
        with Path(attach.buffer).open("r+b") as file:
            shape = attach.max_rows, table.source.row_bytes
            self._ids, self._rows = wire.split_buffer(file.fileno(), *shape)

    def fetch(self, fetch: wire.Fetch) -> wire.Rows:
        self._step += 1
        if fetch.step != self._step or not 0 <= fetch.count <= len(self._ids):
            raise ValueError(f"{fetch} is out of order, or more than the buffer holds")
        ids = self._ids[: fetch.count].copy()  # So that they cannot change after the check.
        wire.check_ids(ids, self._table.source.rows)
        hits = self._table.gather(ids, self._rows[: fetch.count])
        return wire.Rows(fetch.step, fetch.count, hits)
