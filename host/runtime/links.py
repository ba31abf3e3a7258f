"""The connection between rank 0 and each other rank."""

import queue
import socket
import struct
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import msgspec

from host.runtime.shutdown import Shutdown
from host.worker.orders import Answer, Order, RankLost, Report, Tagged, Transfer

LENGTH = struct.Struct("<I")
# TCP keep-alive: a machine that vanishes closes nothing, and is noticed in about 20 seconds.
KEEPALIVE = {socket.TCP_KEEPIDLE: 5, socket.TCP_KEEPINTVL: 5, socket.TCP_USER_TIMEOUT: 20_000}


class Hello(Tagged, frozen=True):
    rank: int
    settings: dict[str, Any]


class Welcome(Tagged, frozen=True):
    store_port: int


class Goodbye(Tagged, frozen=True):
    failure: str | None


class Alive(Tagged, frozen=True):
    """A periodic message. Without it, a stuck rank would be noticed only once it had work."""


Message = Hello | Welcome | Goodbye | Alive | Order | Answer | Transfer | Report


class Link:
    """Length-prefixed MessagePack. Any thread may send."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.on_alive: Callable[[], None] = lambda: None
        self._reader = connection.makefile("rb")
        self._decode = msgspec.msgpack.Decoder(Message).decode
        self._sending = threading.Lock()
        self._reports: dict[int, Future[None]] = {}
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in {socket.TCP_NODELAY: 1, **KEEPALIVE}.items():
                connection.setsockopt(socket.IPPROTO_TCP, option, value)

    def send(self, message: Message) -> None:
        data = msgspec.msgpack.encode(message)
        with self._sending, suppress(OSError):  # The reading thread reports a lost peer.
            self.socket.sendall(LENGTH.pack(len(data)) + data)

    def read(self, limit: int = 2**32) -> Message | None:
        """None if the peer is gone, or is not one of ours."""
        with suppress(OSError, struct.error, ValueError):
            [length] = LENGTH.unpack(self._reader.read(LENGTH.size))
            message: Message = self._decode(self._reader.read(min(length, limit)))
            return message
        return None

    def close(self) -> None:
        self._reader.close()
        self.socket.close()

    def watch(self, peer: int, shutdown: Shutdown) -> None:
        """From now on, either rank stops if the other does. Use `receive` in place of `read`."""
        self.peer = peer
        self.socket.settimeout(None)
        shutdown.farewells.append(lambda failure: self.send(Goodbye(failure)))
        threading.Thread(target=self._watch, args=[shutdown], daemon=True).start()

    def receive(self, seconds: float) -> Any:
        """The next message, or None if there was none in time."""
        with suppress(queue.Empty):
            return self._inbox.get(timeout=min(seconds, threading.TIMEOUT_MAX))
        return None

    def answer(self, seconds: float) -> Any:
        if (message := self.receive(seconds)) is None:
            raise RankLost(f"rank {self.peer} gave no answer in {seconds:g} s")
        return message

    def start(self, order: Transfer) -> Future[None]:
        self._reports[order.lease.id] = future = Future[None]()
        self.send(order)
        return future

    def _watch(self, shutdown: Shutdown) -> None:
        while (message := self.read()) and not isinstance(message, Goodbye):
            if isinstance(message, Alive):
                self.on_alive()
            elif not isinstance(message, Report):
                self._inbox.put(message)
            elif message.error is None:
                self._reports.pop(message.lease_id).set_result(None)
            else:
                error = RuntimeError(f"rank {self.peer}: {message.error}")
                self._reports.pop(message.lease_id).set_exception(error)
        if shutdown.stopping:
            return
        if not isinstance(message, Goodbye):
            shutdown.fail(f"rank {self.peer} died, or its machine cannot be reached")
        elif message.failure:
            shutdown.fail(f"rank {self.peer}: {message.failure}" if self.peer else message.failure)
        elif self.peer:
            shutdown.fail(f"rank {self.peer} was stopped")
        else:
            shutdown.stop()
