"""Sends streamed, greedy completions, and notes when each token arrives."""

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


def _has_tokens(choice: dict[str, Any]) -> bool:
    """A chat's first chunk may only name the role, before the prompt has been read."""
    delta = choice.get("delta")
    return delta is None or any(value for name, value in delta.items() if name != "role")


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
        body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, **fields}
        return self._open("/v1/completions", body, len(prompt), seen)

    def chat(self, text: str, max_tokens: int) -> Stream:
        """The reply may end sooner. The salt, or llama.cpp's field, keeps the cache out of it."""
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}
        body |= {"cache_salt": str(self.tokens(4)), "cache_prompt": False}
        return self._open("/v1/chat/completions", body, 0, 0)

    def _open(self, route: str, body: dict[str, Any], prompt_tokens: int, seen: int) -> Stream:
        usual = {"model": self._model, "temperature": 0, "stream_options": {"include_usage": True}}
        self.streams.append(stream := Stream(prompt_tokens, time.perf_counter()))
        self._tasks.append(asyncio.create_task(self._run(stream, route, usual | body, seen)))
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

    async def _run(self, stream: Stream, route: str, body: dict[str, Any], seen: int) -> None:
        max_tokens = body["max_tokens"] if body.get("ignore_eos") else 0
        usage: dict[str, Any] = {}
        try:
            async with aclosing(self._remote.stream(route, body)) as events:
                async for event in events:
                    usage = event.get("usage") or usage
                    if any(map(_has_tokens, event.get("choices") or ())):
                        stream.arrivals.append(time.perf_counter())
                        self._changed.set()
            stream.output_tokens = usage.get("completion_tokens", len(stream.arrivals))
            stream.prompt_tokens = stream.prompt_tokens or usage.get("prompt_tokens", 0)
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
