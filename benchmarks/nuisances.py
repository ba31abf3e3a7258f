"""Clients and faults that could stall a server, each with an ordinary twin of the same size.

`bystander.py` times another client beside them, and the soak checks that client's bits.
"""

import json
import os
import random
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from hookspecs.testing import Server, wait_until

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
NESTED = 'root ::= item+\nitem ::= [a-zA-Z ]+ | "(" root ")"'
AMBIGUOUS = "start: s\ns: s s | /[a-z ]/"
LONG = {"prompt": "Once upon a time", "max_tokens": 1000, "ignore_eos": True, "stream": True}
DISK_SECONDS = 1


class Call:
    """A request on its own thread. It reads `rate` bytes a second, or all, or with 0 nothing."""

    def __init__(self, url: str, route: str, body: object, rate: int | None = None) -> None:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = f"POST {route} HTTP/1.1\r\nHost: a\r\nConnection: close\r\n"
        self.reply = b""  # Only its start.
        self._socket = socket.socket()
        if rate is not None:  # Loopback's usual buffers would hide a slow reader for megabytes.
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**12)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 2**10)
        self._socket.connect((httpx.URL(url).host, httpx.URL(url).port))
        self._closed = threading.Event()
        request = f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data
        self.thread = threading.Thread(target=self._run, args=[request, rate])
        self.thread.start()

    def close(self) -> None:
        self._closed.set()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.thread.join()
        self._socket.close()

    def _run(self, request: bytes, rate: int | None) -> None:
        with suppress(OSError):
            self._socket.sendall(request)
        with suppress(OSError):
            while rate != 0 and (data := self._socket.recv(rate or 2**20)):
                self.reply += data[: max(2**12 - len(self.reply), 0)]
                if self._closed.wait(1 if rate else 0):
                    return


@dataclass
class Scene:
    server: Server
    model: Path
    disk: Path
    vocab_size: int


@contextmanager
def open_scene(model: Path, disk: Path, *flags: str) -> Iterator[Scene]:
    plugins = "--admin", "--plugins=worker_ext,kv_disk", f"--kv-disk-path={disk}"
    vocab_size = json.loads((model / "config.json").read_text())["vocab_size"]
    with Server(model, *plugins, f"--kv-disk-timeout={DISK_SECONDS}", *flags) as server:
        yield Scene(server, model, disk, vocab_size)


Start = Callable[[], AbstractContextManager[object]]


class Nuisance(NamedTuple):
    prepare: Callable[[Scene, bool], Start]
    """Takes whether to be rude. Slow preparations happen here, before anything is timed."""
    first: bool = False
    """Whether it begins before the bystander does."""


def _request(route: str, bodies: Callable[[Scene], tuple[Any, Any]]) -> Nuisance:
    """`bodies` gives the rude one and its twin. None is a short prompt in as many bytes."""

    def prepare(scene: Scene, rude: bool) -> Start:
        bad, good = bodies(scene)
        data = json.dumps(bad if rude else good or bad).encode()
        if not (rude or good):
            short = {"messages": [{"role": "user", "content": "a"}]} if route == CHAT else {}
            data = json.dumps(short or {"prompt": "a"})[:-1].encode().ljust(len(data) - 17)
            data += b', "max_tokens": 1}'
        return lambda: closing(Call(scene.server.url, route, data))

    return Nuisance(prepare)


def _grammar(grammar: str, n: int) -> Nuisance:
    body = LONG | {"n": n, "seed": 0}
    twin = body | {"guided_regex": "[a-z ]+"}
    return _request(COMPLETIONS, lambda _: (body | {"guided_grammar": grammar}, twin))


def optional_properties(count: int) -> dict[str, Any]:
    """A new schema each time, so that none is in the server's cache."""
    names = (f"p{number}" for number in range(count))
    return {"title": str(random.random()), "properties": {n: {"type": "string"} for n in names}}


def _schemas(_: Scene) -> tuple[Any, Any]:
    slow = optional_properties(9000)
    quick = optional_properties(9) | {"description": "a" * len(json.dumps(slow))}
    return tuple({"prompt": "a", "max_tokens": 8, "guided_json": one} for one in (slow, quick))


def _biases(scene: Scene) -> tuple[Any, Any]:
    bias = dict.fromkeys(range(min(scene.vocab_size, 30_000)), 0.5)
    return LONG | {"n": 128, "logit_bias": bias}, LONG | {"n": 128}


def _unread_logprobs(scene: Scene, rude: bool) -> Start:
    prompts = [random.choices(range(3, 259), k=1000) for _ in range(8)]
    body = {"prompt": prompts, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 1}
    rate = 0 if rude else None
    return lambda: closing(Call(scene.server.url, COMPLETIONS, body | {"stream": True}, rate))


def _update_beside_a_reader(scene: Scene, rude: bool) -> Start:
    server = scene.server
    body = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 20}
    body |= {"max_tokens": 700, "ignore_eos": True, "stream": True}
    update = {"model_path": str(scene.model)}

    @contextmanager
    def start() -> Iterator[None]:
        with ExitStack() as stack:
            before = server.metric("generation_tokens_total")
            stack.enter_context(closing(Call(server.url, CHAT, body, 4096 if rude else None)))
            wait_until(lambda: server.metric("generation_tokens_total") > before + 100)
            stack.enter_context(closing(Call(server.url, "/update_weights_from_disk", update)))
            time.sleep(2)  # No route says when the weights have been read and the drain begins.
            yield

    return start


def _hung_disk(scene: Scene, rude: bool) -> Start:
    """A load opens a FIFO, and then more prompts are saved than the cache holds."""
    server = scene.server

    def ask(prompt: list[int]) -> None:
        server.complete(prompt, max_tokens=1)

    @contextmanager
    def start() -> Iterator[None]:
        known = set(scene.disk.rglob("*.kv"))
        ask(prompt := random.choices(range(3, 259), k=40))
        [file] = wait_until(lambda: set(scene.disk.rglob("*.kv")) - known)
        if rude:
            file.unlink()
            os.mkfifo(file)
        server.http.post("/reset_prefix_cache").raise_for_status()
        ask(prompt)
        cache = server.http.get("/server_info").json()["config"]["kv_cache_tokens"]
        for _ in range(cache // 500 + 2):
            ask(random.choices(range(3, 259), k=500))
        try:
            yield
        finally:
            if rude:
                os.close(os.open(file, os.O_WRONLY))

    return start


def _refused(route: str, body: Callable[[], Any]) -> Nuisance:
    return _request(route, lambda _: (body(), None))


NUISANCES = {
    "A nested grammar": _grammar(NESTED, n=1),
    "An ambiguous grammar, n=100": _grammar(AMBIGUOUS, n=100),
    "9,000 optional properties": _request(COMPLETIONS, _schemas),
    "30,000 logit biases, n=128": _request(COMPLETIONS, _biases),
    "Unread echo logprobs, 1,024 choices": Nuisance(_unread_logprobs),
    "A weight update beside a slow reader": Nuisance(_update_beside_a_reader, first=True),
    "A hung disk under kv_disk": Nuisance(_hung_disk, first=True),
    "Spaces before a long prompt": _refused(
        COMPLETIONS, lambda: {"prompt": " " * 2**19 + "word " * 2**21}
    ),
    "15 MB of spaces": _refused(COMPLETIONS, lambda: {"prompt": " " * 15_000_000}),
    "30 long prompts": _refused(COMPLETIONS, lambda: {"prompt": ["word " * 100_000] * 30}),
    "300,000 messages": _refused(
        CHAT, lambda: {"messages": [{"role": "user", "content": "a"}] * 300_000}
    ),
    "A million unknown fields": _refused(
        COMPLETIONS, lambda: {"prompt": "a"} | dict.fromkeys(map(str, range(10**6)), 1)
    ),
}


class Watched(NamedTuple):
    bits: list[tuple[int, float]]
    """Each token, and its logprob."""
    seconds: float
    longest_gap: float


def watch(
    scene: Scene, tokens: int, seconds: float, nuisance: Nuisance | None = None, rude: bool = True
) -> Watched:
    """The bystander's stream, until it has `tokens`, or `seconds` have passed since its first."""
    server, bits = scene.server, []
    start = nuisance.prepare(scene, rude) if nuisance else ExitStack
    body = LONG | {"max_tokens": tokens, "seed": 1, "logprobs": 0, "return_token_ids": True}
    first = bool(nuisance and nuisance.first)
    with ExitStack() as stack:
        if first:
            stack.enter_context(start())
        times = [time.monotonic()]
        with server.http.stream("POST", COMPLETIONS, json=body) as reply:
            for line in reply.raise_for_status().iter_lines():
                if not line.startswith("data: {"):
                    continue
                [choice] = json.loads(line[6:])["choices"]
                bits.append((choice["token_ids"][0], choice["logprobs"]["token_logprobs"][0]))
                times.append(time.monotonic())
                if len(bits) == 1 and not first:
                    stack.enter_context(start())
                if times[-1] > times[1] + seconds:
                    break
    gauges = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
    wait_until(lambda: not any(map(server.metric, gauges)))
    gaps = [later - earlier for earlier, later in pairwise(times)]
    return Watched(bits, times[-1] - times[0], max(gaps))
