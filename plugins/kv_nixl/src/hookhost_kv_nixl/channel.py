"""The side channel's sockets."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Self, TypeVar

import zmq
from msgspec import msgpack

from hookhost_kv_nixl.options import Address
from hookhost_kv_nixl.wire import Answer, Denial, Question
from hookspecs import ConfigError

A = TypeVar("A", bound=Answer)

TICK_MS = 100
LARGEST_MESSAGE = 16 << 20


class PeerError(Exception):
    """The peer cannot give the KV."""


def _socket(kind: int) -> "zmq.Socket[bytes]":
    made: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    made.linger, made.maxmsgsize = 0, LARGEST_MESSAGE
    return made


def _connect(made: "zmq.Socket[bytes]", peer: Address) -> None:
    made.ipv6 = ":" in peer.host
    made.connect(f"tcp://{peer}")


def listen(
    address: Address, answer: Callable[[Question], Answer | None], tick: Callable[[], None]
) -> None:
    """Answer on a thread, so that a peer never waits for a step."""
    server = _socket(zmq.ROUTER)
    try:
        found = min(socket.getaddrinfo(*address, type=socket.SOCK_STREAM))
        server.ipv6 = found[0] == socket.AF_INET6
        server.bind(f"tcp://{Address(str(found[4][0]), address.port)}")
    except (OSError, UnicodeError, zmq.ZMQError) as error:
        raise ConfigError(f"cannot listen on --nixl-side-channel {address}: {error}") from None

    def serve() -> None:
        while True:
            if server.poll(TICK_MS):
                sender, *_, data = server.recv_multipart()
                try:
                    reply = answer(msgpack.decode(data, type=Question))
                except (ValueError, RecursionError) as error:
                    reply = Denial(f"it runs another version of this plugin: {error!s:.200}")
                if reply:
                    server.send_multipart([sender, msgpack.encode(reply)])
            tick()

    threading.Thread(target=serve, daemon=True).start()


class Conversation:
    """Questions to one peer. Unlike a bare ZMQ socket, it gives up at once on one that is dead."""

    def __init__(self, peer: Address, timeout: float) -> None:
        self._peer = peer
        self._timeout = timeout
        self._socket = _socket(zmq.DEALER)
        self._events = self._socket.get_monitor_socket(
            zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_DISCONNECTED
        )
        _connect(self._socket, peer)

    def ask(self, question: Question, kind: type[A]) -> A:
        self._socket.send(msgpack.encode(question))
        readable, _, _ = zmq.select([self._socket, self._events], [], [], self._timeout)
        if self._socket not in readable:
            raise PeerError(
                f"{self._peer} {'cannot be reached' if readable else 'does not answer'}"
            )
        try:
            answer = msgpack.decode(self._socket.recv_multipart()[-1], type=Answer)
        except (ValueError, RecursionError) as error:
            raise PeerError(f"{self._peer} sent nonsense: {error!s:.200}") from None
        if isinstance(answer, Denial):
            raise PeerError(f"{self._peer} says that {answer.reason:.200}")
        if not isinstance(answer, kind):
            raise PeerError(f"{self._peer} sent a {type(answer).__name__} out of turn")
        return answer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.disable_monitor()
        self._events.close(linger=0)
        self._socket.close()


class Notifier:
    """Sends one-way messages without waiting. If one is lost, the lease expires instead."""

    def __init__(self) -> None:
        self._sockets: dict[Address, zmq.Socket[bytes]] = {}
        self._lock = threading.Lock()

    def send(self, peer: Address, message: Question) -> None:
        with self._lock, suppress(zmq.Again):
            if peer not in self._sockets:
                self._sockets[peer] = _socket(zmq.DEALER)
                _connect(self._sockets[peer], peer)
            self._sockets[peer].send(msgpack.encode(message), zmq.NOBLOCK)

    def close(self) -> None:
        with self._lock:
            while self._sockets:
                self._sockets.popitem()[1].close()
