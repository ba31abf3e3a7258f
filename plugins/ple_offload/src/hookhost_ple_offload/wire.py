"""What a rank and the table process say to each other.

A rank pushes an `Attach` to the process's socket. All else passes on a socket of the rank's own,
one for each table. Row ids and rows lie in the rank's shared buffer: the ids first, as int64.
"""

import mmap
from typing import Annotated

import numpy as np
import zmq
from msgspec import Meta, Struct

from hookhost_ple_offload.faults import Fault
from hookhost_ple_offload.options import Storage
from hookhost_ple_offload.sources import Source

LARGEST_MESSAGE = 16 << 20


class Setup(Struct, frozen=True):
    """One line on the standard input of a table process that a server starts."""

    socket: str
    storage: Storage
    cache_bytes: int
    fault: Fault | None


class Message(Struct, frozen=True, tag=True):
    pass


class Attach(Message, frozen=True):
    source: Source
    rank: int
    socket: str
    buffer: str
    max_rows: int


class Passed(Message, frozen=True):
    """The phase "load", and then "attach", has ended well."""

    phase: str
    pid: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    """After "attach", that of the table process."""


class Fetch(Message, frozen=True):
    """It also releases the buffer: the rank has taken the rows of the step before."""

    step: int
    count: int


class Rows(Message, frozen=True):
    step: int
    count: int
    cache_hits: int


class Failure(Message, frozen=True):
    reason: str


Reply = Passed | Rows | Failure


def new_socket(kind: int) -> "zmq.Socket[bytes]":
    made: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    made.linger, made.maxmsgsize = 0, LARGEST_MESSAGE
    return made


def buffer_bytes(max_rows: int, row_bytes: int) -> int:
    return max_rows * (8 + row_bytes)


def split_buffer(descriptor: int, max_rows: int, row_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    memory = np.frombuffer(mmap.mmap(descriptor, buffer_bytes(max_rows, row_bytes)), np.uint8)
    return memory[: 8 * max_rows].view(np.int64), memory[8 * max_rows :].reshape(-1, row_bytes)


def check_ids(ids: np.ndarray, rows: int) -> None:
    if len(ids) and not 0 <= ids.min() <= ids.max() < rows:
        raise ValueError(f"a row id is outside the table's {rows} rows")
