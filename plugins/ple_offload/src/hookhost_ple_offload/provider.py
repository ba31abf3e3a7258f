"""A rank's side. Whatever goes wrong, it stops the engine before a token is computed."""

import itertools
import logging
import math
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
import torch
import zmq
from msgspec import msgpack

from hookhost_ple_offload import wire
from hookhost_ple_offload.child import Child
from hookhost_ple_offload.faults import Fault, inject
from hookhost_ple_offload.options import PleOptions
from hookhost_ple_offload.sources import locate
from hookspecs import ConfigError, EngineError, TableSpec, WorkerContext

logger = logging.getLogger(__name__)

SHARED_MEMORY = "/dev/shm"
WAIT_BUCKETS = (1e-5, 1e-4, 1e-3, 0.01, 0.1, 1, 10)
GLANCE_MS = 100


class Rank:
    """What a rank's tables share. The first rank of a machine starts its table process."""

    def __init__(self, options: PleOptions, worker: WorkerContext) -> None:
        self.options = options
        self.worker = worker
        self.fault = Fault.parse(options.ple_fault)
        self.numbers = itertools.count()
        metrics = worker.metrics
        self.wait = metrics.histogram("ple_wait_seconds", "A layer's wait for rows.", WAIT_BUCKETS)
        self.rows = metrics.counter("ple_rows", "Rows fetched.")
        self.hits = metrics.counter("ple_cache_hits", "Rows that were in memory.")
        self.table_pid = 0
        memory = metrics.gauge("ple_table_memory_bytes", "The table process's resident memory.")
        memory.set_function(self._table_memory)

        self.door = (options.ple_socket or worker.runtime_dir / "door").expanduser().absolute()
        self.child: Child | None = None
        if options.ple_socket and not self.door.exists():
            logger.warning("Waiting for hookhost-ple-table to listen on %s", self.door)
        if worker.local_rank == 0 and not options.ple_socket:
            storage = options.ple_storage or "ram"
            setup = wire.Setup(str(self.door), storage, options.cache_bytes, self.fault)
            self.child = child = Child(setup, options.ple_startup_timeout)
            worker.defer(self._stop_child)
            try:
                child.await_ready(options.ple_startup_timeout)
            except OSError as error:
                raise ConfigError(self.give_up("config", 0, error)) from None

    def give_up(self, phase: str, step: int, reason: object) -> str:
        """Returns the diagnostic."""
        if self.child:
            self.child.failed = True
        return f"phase {phase}, step {step}, rank {self.worker.rank}: {reason}"

    def _stop_child(self) -> None:
        assert self.child
        try:
            self.child.stop()
        except OSError as error:
            self.worker.fail(f"phase shutdown, rank {self.worker.rank}: {error}")

    def _table_memory(self) -> float:
        """Read from outside, so that a scrape never waits for the table process."""
        try:
            return psutil.Process(self.table_pid).memory_info().rss
        except psutil.Error:
            return math.nan


class Provider:
    """One table. It has one step in flight, so its buffer is free whenever it asks for the next."""

    def __init__(self, rank: Rank, table: TableSpec) -> None:
        self._rank = rank
        self._table = table
        self._step = self._count = 0
        self._phase = "attach"
        self._pending = False
        self._gone = threading.Event()
        try:
            self._attach()
        except (OSError, ValueError, zmq.ZMQError) as error:
            raise ConfigError(rank.give_up(self._phase, 0, error)) from None
        self._phase = "idle"

    def prefetch(self, row_ids: torch.Tensor) -> None:
        self._step += 1
        with self._failing_closed("prefetch"):
            self._check_and_send(row_ids)

    def gather_into(self, out: torch.Tensor) -> None:
        began = time.perf_counter()
        with self._failing_closed("gather"):
            if not self._pending or out.shape != (self._count, self._table.width):
                raise ValueError(f"{len(out)} rows are wanted, which were not asked for")
            reply = self._receive(self._rank.options.ple_step_timeout, "--ple-step-timeout")
            asked = self._step, self._count
            if not isinstance(reply, wire.Rows) or (reply.step, reply.count) != asked:
                raise ValueError(f"the table process sent {reply}, which is not this step's")
            out.view(torch.uint8).copy_(self._rows[: self._count])
            self._rank.hits.inc(reply.cache_hits)
        self._pending, self._phase = False, "idle"
        self._rank.rows.inc(self._count)
        self._rank.wait.observe(time.perf_counter() - began)

    def _attach(self) -> None:
        rank, source, most = self._rank, locate(self._table.tensors), self._table.max_rows_per_step
        address = rank.worker.runtime_dir / f"{rank.worker.local_rank}.{next(rank.numbers)}"
        self._link = wire.new_socket(zmq.PAIR)
        self._link.bind(f"ipc://{address}")
        events = self._link.get_monitor_socket(zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        threading.Thread(target=self._monitor, args=[events], daemon=True).start()

        # The file has no name, so nothing is left of it however the processes end.
        with (
            tempfile.TemporaryFile(dir=SHARED_MEMORY) as file,
            wire.new_socket(zmq.PUSH) as door,
        ):
            size = wire.buffer_bytes(most, source.row_bytes)
            try:
                os.posix_fallocate(file.fileno(), 0, size)
            except OSError as error:
                problem = f"too little shared memory in {SHARED_MEMORY} for {size >> 10} KiB"
                raise OSError(f"{problem} ({error.strerror})") from None
            self._ids, rows = wire.split_buffer(file.fileno(), most, source.row_bytes)
            self._rows = torch.from_numpy(rows)
            buffer = f"/proc/{os.getpid()}/fd/{file.fileno()}"
            door.connect(f"ipc://{rank.door}")
            door.send(
                msgpack.encode(wire.Attach(source, rank.worker.rank, str(address), buffer, most))
            )
            for phase in "load", "attach":
                self._phase = phase
                reply = self._receive(rank.options.ple_startup_timeout, "--ple-startup-timeout")
                if not isinstance(reply, wire.Passed) or reply.phase != phase:
                    raise ValueError(f"the table process sent {reply} out of turn")
                if phase == "load":
                    with suppress(zmq.Again):  # It has died, which the next wait will tell.
                        self._link.send(b"", zmq.NOBLOCK)
                else:
                    rank.table_pid = reply.pid

    def _check_and_send(self, row_ids: torch.Tensor) -> None:
        if self._pending:
            raise ValueError("the rows of the step before were never taken")
        if row_ids.ndim != 1 or row_ids.is_floating_point() or len(row_ids) > len(self._ids):
            raise ValueError(f"row ids must be a list of at most {len(self._ids)} integers")
        wire.check_ids(ids := row_ids.cpu().numpy(), self._table.rows)
        self._count, self._pending = len(ids), True
        self._ids[: len(ids)] = ids
        self._phase = "gather"  # Before the fetch can kill it, and the monitor names a phase.
        self._link.send(msgpack.encode(wire.Fetch(self._step, len(ids))), zmq.NOBLOCK)

    def _receive(self, seconds: float, flag: str) -> wire.Reply:
        deadline = time.monotonic() + seconds
        while not self._link.poll(GLANCE_MS):
            if self._gone.is_set() or (self._rank.child and self._rank.child.has_ended()):
                raise OSError("the table process died")
            if time.monotonic() > deadline:
                raise TimeoutError(f"no answer from {self._rank.door} within {flag} {seconds:g}")
        try:
            reply: wire.Reply = msgpack.decode(self._link.recv(), type=wire.Reply)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the table process sent nonsense: {error!s:.200}") from None
        if isinstance(reply, wire.Failure):
            raise OSError(f"the table process failed: {reply.reason}")
        return reply

    @contextmanager
    def _failing_closed(self, phase: str) -> Iterator[None]:
        self._phase = phase
        try:
            yield
        except Exception as error:
            reason = self._rank.give_up(self._phase, self._step, error)
            self._rank.worker.fail(reason)
            raise EngineError(reason) from None

    def _monitor(self, events: "zmq.Socket[bytes]") -> None:
        """Notices a death between steps too."""
        worker, phase = self._rank.worker, "monitor"
        try:
            watch = inject(self._rank.fault, phase, worker.rank, events.recv_multipart)
            watch()  # It has connected,
            watch()  # and now it has gone.
            phase, reason = self._phase, "the table process died"
        except BaseException as error:
            reason = f"the monitor failed: {error}"
        worker.fail(self._rank.give_up(phase, self._step, reason))
        self._gone.set()
