"""Sends streamed, greedy completions of random prompts, and notes when each token arrives."""

import asyncio
import random
import time
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from host.common.http_client import Remote, RemoteError

TOKEN_IDS = range(1000, 20_000)
"""Ordinary tokens in any vocabulary. Prompts are sent as ids, so their length is exact."""


@dataclass
class Stream:
    """One request."""

    prompt_tokens: int
    sent: float
    arrivals: list[float] = field(default_factory=list)
    output_tokens: int = 0
    cached_tokens: int = 0
    ended: bool = False

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent


Traces = dict[str, dict[int, list[Stream]]]
"""The streams of each workload, by the server's number."""


class Load:
    """The requests of one workload on one server. Leaving it cancels those that still run."""

    def __init__(self, remote: Remote, model: str, seed: str) -> None:
        self.streams: list[Stream] = []
        self._remote = remote
        self._server = remote.url
        self._model = model
        self._random = random.Random(seed)
        self._tasks: list[asyncio.Task[None]] = []
        self._changed = asyncio.Event()
        self._error: Exception | None = None

    def tokens(self, count: int) -> list[int]:
        return self._random.choices(TOKEN_IDS, k=count)

    def start(self, prompt_tokens: int, max_tokens: int) -> Stream:
        return self.send(self.tokens(prompt_tokens), max_tokens)

    def send(self, prompt: list[int], max_tokens: int, seen: int = 0, **fields: object) -> Stream:
        """The server has been sent the first `seen` tokens before, and may have cached them."""
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream_options": {"include_usage": True},
            **fields,
        }
        self.streams.append(stream := Stream(len(prompt), time.perf_counter()))
        self._tasks.append(asyncio.create_task(self._run(stream, body, seen)))
        return stream

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def finish(self, *streams: Stream) -> None:
        for stream in streams:
            while not stream.ended:
                await self._change()

    async def advance(self, streams: list[Stream], tokens: int) -> None:
        """Wait until each of these streams has had this many more tokens."""
        for stream, goal in [(stream, len(stream.arrivals) + tokens) for stream in streams]:
            while len(stream.arrivals) < goal:
                if stream.ended:
                    raise RemoteError(f"{self._server} ended a stream that was still needed")
                await self._change()

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _change(self) -> None:
        await self._changed.wait()
        self._changed.clear()
        if self._error:
            raise self._error

    async def _run(self, stream: Stream, body: dict[str, Any], seen: int) -> None:
        max_tokens = body["max_tokens"]
        usage: dict[str, Any] = {}
        try:
            async with aclosing(self._remote.stream("/v1/completions", body)) as events:
                async for event in events:
                    usage = event.get("usage") or usage
                    if event.get("choices"):
                        stream.arrivals.append(time.perf_counter())
                        self._changed.set()
            stream.output_tokens = usage.get("completion_tokens", len(stream.arrivals))
            if not stream.arrivals or stream.output_tokens < max_tokens:
                got = f"{stream.output_tokens} of {max_tokens} tokens"
                raise RemoteError(f"{self._server} gave {got}; it must honour ignore_eos")
            details = usage.get("prompt_tokens_details") or {}
            stream.cached_tokens = details.get("cached_tokens") or 0
            if stream.cached_tokens > seen + stream.prompt_tokens / 8:
                raise RemoteError(f"{self._server} had a prompt in its cache; change --seed")
            stream.ended = True
        except Exception as error:
            self._error = error
        self._changed.set()
