"""`make soak`: many clients, some of them rude, on a tiny model with a small cache.

On the CPU a seeded request has one answer, whatever else the server does. So each question of a
pool is first asked alone, and under load every reply must equal that one, byte for byte.
"""

import argparse
import asyncio
import json
import random
import re
import socket
import sys
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil

from hookspecs.testing import Server, wait_until
from hookspecs.testing.server import PATIENCE_SECONDS
from hookspecs.testing.tiny import build_tiny
from nuisances import NUISANCES, open_scene, watch
from support.soak_pool import INVALID, essence, keeps_its_constraint, make_pool

FLAGS = [
    *("--device", "cpu", "--threads", "1", "--kv-cache-tokens", "2048"),
    *("--response-store-mb", "1", "--max-sessions", "64"),
    *("--plugins", "scheduler_compute_share", "--max-parallel-prefills", "4"),
]
FATES = [
    *["left mid-body", "left before the reply", "left mid-stream", "left mid-stream"],
    *["refused"] * 2,
    "read slowly",
    *["answered"] * 13,
]
WARM_UP = 0.3
"""The share of the requests after which memory must stay flat."""
MAX_GROWTH_MIB = 8
BYSTANDER_TOKENS = 1000
AT_REST = "kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"
SIGNS_OF_STRESS = {
    "preemptions": ("num_preemptions_total", {}),
    "aborted choices": ("request_success_total", {"finished_reason": "abort"}),
    "cached prompt tokens": ("prefix_cache_hits_total", {}),
}


class WrongReply(Exception):
    pass


class Connection:
    """Just enough of HTTP/1.1. A library would take more of the cores than the server does."""

    def __init__(self, url):
        self._address = httpx.URL(url).host, httpx.URL(url).port
        self._reader = self._writer = None

    async def send(self, route, body, whole=True):
        if not self._writer:
            await self._open()
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = f"POST {route} HTTP/1.1\r\nHost: soak\r\nContent-Length: {len(data)}\r\n\r\n"
        self._writer.write(head.encode() + (data if whole else data[: len(data) // 2]))
        await self._writer.drain()

    async def receive(self, most=None, pause=0):
        """The status, and the body or up to `most` events. It pauses after the head."""
        head = await self._reader.readuntil(b"\r\n\r\n")
        status, pieces = int(head.split()[1]), []
        await asyncio.sleep(pause)
        if length := re.search(rb"content-length: (\d+)", head):
            return status, [await self._reader.readexactly(int(length[1]))]
        while len(pieces) != most:
            size = int(await self._reader.readuntil(b"\r\n"), 16)
            chunk = await self._reader.readexactly(size + 2)
            if not size:
                break
            pieces.append(chunk[:-2])
        return status, pieces

    def close(self):
        if self._writer:
            self._writer.close()
        self._reader = self._writer = None

    async def _open(self):
        """With loopback's usual buffers, the server would never notice a slow reader."""
        raw = socket.socket()
        raw.setblocking(False)
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**13)
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 2**10)
        await asyncio.get_running_loop().sock_connect(raw, self._address)
        self._reader, self._writer = await asyncio.open_connection(sock=raw, limit=2**12)


def previous_response(pieces):
    return {"previous_response_id": re.search(rb"resp_\w+", pieces[0])[0].decode()}


async def record(url, pool):
    """Each question has its own salt, so that no answer comes from another's cache."""
    with closing(Connection(url)) as connection:
        for number, question in enumerate(pool):
            extra = {}
            while question:
                salt = {"cache_salt": f"{number} {bool(extra)}"}
                await connection.send(question.route, question.body | extra | salt)
                status, pieces = await asyncio.wait_for(connection.receive(), PATIENCE_SECONDS)
                failed = status != 200 or any(b'"error":{' in piece for piece in pieces)
                if failed or not keeps_its_constraint(question, pieces):
                    raise WrongReply(f"alone, {question.body} got {status} {pieces}")
                question.answer = essence(pieces)
                if question := question.follow_up:
                    extra = previous_response(pieces)


class Client:
    def __init__(self, url, pool, longest_pause):
        self.connection = Connection(url)
        self._pool = pool
        self._longest_pause = longest_pause
        self._follow_up = None

    async def play(self, fate, rng):
        if fate == "refused":
            return await self._ask_wrongly(*rng.choice(INVALID))
        question, extra = self._follow_up or (rng.choice(self._pool), {})
        self._follow_up = None
        if fate == "left mid-stream" and not question.body["stream"]:
            question, extra = rng.choice([one for one in self._pool if one.body["stream"]]), {}
        body = question.body | extra | self._scheduling(rng)
        await self.connection.send(question.route, body, whole=fate != "left mid-body")

        pause = rng.random() * self._longest_pause
        if fate == "left mid-stream":
            await self._expect(
                question, most=rng.randrange(max(map(len, question.answer.values())))
            )
        elif fate.startswith("left"):
            await asyncio.sleep(pause * rng.choice([0, 0.001, 0.01, 0.3]))
        else:
            is_slow = fate == "read slowly" or question.shape == "long"
            pieces = await self._expect(question, pause=pause if is_slow else 0)
            if question.follow_up and not is_slow:  # The store soon forgets a response.
                self._follow_up = question.follow_up, previous_response(pieces)
        if fate.startswith("left"):
            self.connection.close()
        return None

    def _scheduling(self, rng):
        """Fields that change when a reply comes, and never what it says."""
        fields = {"priority": rng.choice([-1, *[0] * 8, 1])}
        if rng.random() < 0.3:
            fields |= {"session_id": f"s{rng.randrange(100)}", "session_final": rng.random() < 0.2}
        return fields

    async def _expect(self, question, most=None, pause=0):
        status, pieces = await self.connection.receive(most, pause)
        got, wanted = essence(pieces), question.answer
        if len(pieces) == most:
            wanted = {index: wanted.get(index, [])[: len(got[index])] for index in got}
        if status != 200 or got != wanted:
            raise WrongReply(f"{question.body} got {status}, {first_difference(got, wanted)}")
        return pieces

    async def _ask_wrongly(self, route, body, *refusal):
        await self.connection.send(route, body)
        status, pieces = await self.connection.receive()
        if status == 200 or (status, json.loads(pieces[0])["error"]["param"]) != refusal:
            raise WrongReply(f"{str(body)[:200]} got {status} {pieces}, not {refusal}")


def first_difference(*essences):
    got, wanted = (b"".join(b"".join(one[k]) for k in sorted(one, key=str)) for one in essences)
    same = next((i for i, pair in enumerate(zip(got, wanted, strict=False)) if len({*pair}) > 1), 0)
    around = slice(max(same - 60, 0), same + 60)
    return f"{len(got)} bytes with {got[around]}, not {len(wanted)} with {wanted[around]}"


class Soak:
    def __init__(self, model, requests, clients, pool_size, longest_pause, seed):
        self.failures = []
        self.counts = Counter()
        self.memory = []  # After the warm-up, at the last request, and at rest.
        self._requests = requests
        self._seed = seed

        pool = make_pool(pool_size, seed)
        with Server(model, *FLAGS) as self._server:
            crowd = [Client(self._server.url, pool, longest_pause) for _ in range(clients)]
            try:
                self._run(pool, crowd)
            except Exception as error:
                error.add_note(f"The end of the server's log:\n{self._server.log[-5000:]}")
                raise

    def _run(self, pool, crowd):
        asyncio.run(record(self._server.url, pool))
        before = self._stress()
        asyncio.run(self._load(crowd))
        self.counts.update({name: now - before[name] for name, now in self._stress().items()})
        self._check_the_end()

    async def _load(self, crowd):
        fates = [FATES[number % len(FATES)] for number in range(self._requests)]
        random.Random(self._seed).shuffle(fates)
        turns = enumerate(fates)
        await asyncio.gather(*(self._take_turns(client, turns) for client in crowd))

    async def _take_turns(self, client, turns):
        with closing(client.connection):
            for number, fate in turns:
                if number in (int(self._requests * WARM_UP), self._requests - 1):
                    self._measure_memory()
                try:
                    async with asyncio.timeout(PATIENCE_SECONDS):
                        await client.play(fate, random.Random(f"{self._seed} {number}"))
                except (WrongReply, OSError, EOFError) as error:  # A timeout is an OSError.
                    self.failures.append(f"request {number} ({fate}): {error!r:.1000}")
                    return
                self.counts[fate] += 1

    def _stress(self):
        metric = self._server.metric
        return {name: int(metric(key, **labels)) for name, (key, labels) in SIGNS_OF_STRESS.items()}

    def _measure_memory(self):
        processes = {
            "API": psutil.Process(self._server.process.pid),
            "engine": self._server.ranks[0],
        }
        self.memory.append({name: one.memory_info().rss / 2**20 for name, one in processes.items()})

    def _check_the_end(self):
        server, fail = self._server, self.failures.append
        with suppress(TimeoutError):
            wait_until(lambda: not any(map(server.metric, AT_REST)), seconds=60)
        self._measure_memory()
        for name in filter(server.metric, AT_REST):
            fail(f"at rest, {name} is {server.metric(name)}")
        for name in SIGNS_OF_STRESS:
            if not self.counts[name]:
                fail(f"the load caused no {name}, so it proves too little")
        if status := server.stop():
            fail(f"the server exited with {status}")
        if "Traceback" in server.log:
            fail(f"the log has a traceback: {server.log.partition('Traceback')[2][:3000]}")


def beside_nuisances(model):
    """Failures of a stream that must keep its bits beside each client or fault that stalls."""
    flags = "--device=cpu", "--threads=1", "--kv-cache-tokens=8192"
    with TemporaryDirectory() as disk, open_scene(model, Path(disk), *flags) as scene:
        alone = watch(scene, BYSTANDER_TOKENS, PATIENCE_SECONDS).bits
        failures = [
            f"beside {name!r}, a stream changed or stopped"
            for name, nuisance in NUISANCES.items()
            if watch(scene, BYSTANDER_TOKENS, PATIENCE_SECONDS, nuisance).bits != alone
        ]
        if "Traceback" in scene.server.log:
            failures.append(f"a traceback: {scene.server.log.partition('Traceback')[2][:3000]}")
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--pool-size", type=int, default=400)
    parser.add_argument("--longest-pause", type=float, default=10, help="of a slow reader, in s")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    began = time.monotonic()
    with TemporaryDirectory() as folder:
        model = build_tiny("llama", Path(folder))
        soak = Soak(model, **vars(options))
        soak.failures += beside_nuisances(model)
    print(f"{options.requests} requests, {options.clients} clients, seed {options.seed}")
    for name, count in sorted(soak.counts.items(), key=lambda item: item[0] not in FATES):
        print(f"{count:>9}  {name}")
    print(f"{len(NUISANCES):>9}  clients and faults that could stall, each beside a stream")
    warm, *later = soak.memory
    for name, size in warm.items():
        growth = max((sizes[name] for sizes in later), default=size) - size
        print(f"{name}: {size:.1f} MiB once warm, then {growth:+.1f}; at most +{MAX_GROWTH_MIB}")
        if growth > MAX_GROWTH_MIB:
            soak.failures.append(f"the {name} process grew by {growth:.1f} MiB")
    for failure in soak.failures[:5] + soak.failures[5:][-5:]:
        print("FAILED:", failure)
    print(f"{len(soak.failures)} failures in {time.monotonic() - began:.0f} s")
    return bool(soak.failures)


if __name__ == "__main__":
    sys.exit(main())
