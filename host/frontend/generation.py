"""Runs the choices of one call concurrently, and turns their tokens into text."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec

from hookspecs import (
    FinishReason,
    GenerateOutput,
    GenerateRequest,
    Part,
    RequestError,
    TokenLogprobs,
    Usage,
)
from host.frontend.detokenizer import Detokenizer, StopStrings
from host.frontend.frontend import Frontend
from host.frontend.queue_limit import require_small_settings
from host.frontend.reply_parser import PLAIN, Markup, ReplyParser
from host.frontend.request_metrics import Stopwatch
from host.frontend.tokenizer import Tokenizer

UNSENT_DELTAS = 256


@dataclass
class Delta:
    """A piece of one choice, or all of it."""

    index: int
    first: bool = True
    parts: list[Part] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    """Where each token begins in the choice's whole text."""
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: Sequence[TokenLogprobs] | None = None
    cached_tokens: int = 0
    extensions: dict[str, Any] = field(default_factory=dict)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    """The stop string or the caller's stop token, if one ended the choice."""

    @property
    def text(self) -> str:
        return self.joined("content")

    def joined(self, kind: str) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def extend(self, later: "Delta") -> None:
        self.parts += later.parts
        self.token_ids += later.token_ids
        self.offsets += later.offsets
        self.logprobs += later.logprobs
        self.extensions |= later.extensions
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason


class Choice:
    """Reads one request's outputs."""

    def __init__(
        self, index: int, request: GenerateRequest, tokenizer: Tokenizer, markup: Markup
    ) -> None:
        self.index = index
        self.generated = self.reasoning_tokens = self.cached_tokens = 0
        self.accepted = asyncio.Event()
        self._tokenizer = tokenizer
        self._markup = markup
        self._parser = ReplyParser(markup)
        self._first = True
        self._follow(request)

    def on_accepted(self, request: GenerateRequest) -> None:
        """Adopt the request as the wrappers have changed it."""
        if self._first:
            self._follow(request)
            self.accepted.set()

    def _follow(self, request: GenerateRequest) -> None:
        self.request = request
        self._sampling = sampling = request.sampling
        stops = [sampling.stop] if isinstance(sampling.stop, str) else sampling.stop
        if "" in stops:
            raise RequestError("a stop string is empty", "stop")
        self._stops = StopStrings(stops)
        skipped = self._tokenizer.special_ids if sampling.skip_special_tokens else frozenset()
        self._text = Detokenizer(self._tokenizer, skipped - self._markup.token_ids)
        eos_ids = () if sampling.ignore_eos else self._tokenizer.eos_ids
        self._stop_ids = {*sampling.stop_token_ids, *eos_ids}

    def read(self, output: GenerateOutput) -> Delta:
        delta = Delta(self.index, self._first, finish_reason=output.finish_reason)
        delta.prompt_logprobs, delta.cached_tokens = output.prompt_logprobs, output.cached_tokens
        delta.extensions |= output.extensions
        self._first = False
        self.cached_tokens += output.cached_tokens
        for token in output.token_ids:
            self.generated += 1
            delta.token_ids.append(token)
            delta.offsets.append(self._text.length)
            if output.finish_reason == "stop" and token in self._stop_ids:
                delta.stop_reason = token if token in self._sampling.stop_token_ids else None
                break
            was_reasoning = self._parser.reasoning
            self._pass_on(self._parser.push(self._text.push(token)), delta)
            self.reasoning_tokens += was_reasoning or self._parser.reasoning
            if self._stops.found:
                break
        delta.logprobs += (output.logprobs or [])[: len(delta.token_ids)]
        if delta.finish_reason and not self._stops.found:
            self._pass_on(self._parser.push(self._text.finish(), last=True), delta)
            self._release(delta)
        return delta

    def _pass_on(self, parts: list[Part], delta: Delta) -> None:
        """Stop strings apply only to content, since they would cut reasoning or a call short."""
        for part in parts:
            if part.kind != "content":
                self._release(delta)
                delta.parts.append(part)
                continue
            if text := self._stops.push(part.text, self.generated > self._sampling.min_tokens):
                delta.parts.append(Part("content", text))
            if self._stops.found:
                delta.finish_reason, delta.stop_reason = "stop", self._stops.found
                return

    def _release(self, delta: Delta) -> None:
        if text := self._stops.release():
            delta.parts.append(Part("content", text))


class Generation:
    """Runs `n` choices for each request, numbered in order.

    Entering it submits them all, and raises if any is refused. Leaving it aborts those that still
    run. If it is `streamed`, a slow reader pauses its choices. `LLM` passes `limited=False`, so
    that the queue limit does not apply.
    """

    def __init__(
        self,
        frontend: Frontend,
        requests: Sequence[GenerateRequest],
        markups: Sequence[Markup] = (),
        streamed: bool = False,
        limited: bool = True,
    ) -> None:
        if limited:
            require_small_settings(requests[0], sum(one.sampling.n for one in requests))
        self.choices: list[Choice] = []
        self.leaders: list[Choice] = []  # Each request's first choice.
        for request, markup in zip(requests, markups or [PLAIN] * len(requests), strict=True):
            for number in range(request.sampling.n):
                index = len(self.choices)
                self.choices.append(
                    Choice(index, _single(request, index, number), frontend.tokenizer, markup)
                )
            self.leaders.append(self.choices[-request.sampling.n])
        self._frontend = frontend
        self._limited = limited
        self._room = ExitStack()
        self._deltas: asyncio.Queue[Delta | Exception] = asyncio.Queue(
            UNSENT_DELTAS if streamed else 0
        )
        self._error: Exception | None = None
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=sum(len(choice.request.prompt_token_ids) for choice in self.leaders),
            cached_tokens=sum(choice.cached_tokens for choice in self.leaders),
            output_tokens=sum(choice.generated for choice in self.choices),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in self.choices),
        )

    async def __aenter__(self) -> Self:
        ids = [choice.request.request_id for choice in self.choices]
        if self._limited:
            self._room.enter_context(self._frontend.queue_limit.take(len(ids)))
        try:
            async with self._frontend.submit_barrier.submitting(ids) if ids[1:] else nullcontext():
                await self._submit()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        with self._room:
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def __aiter__(self) -> AsyncIterator[Delta]:
        unfinished = len(self.choices)
        while unfinished:
            delta = await self._deltas.get()
            if isinstance(delta, Exception):
                raise delta
            unfinished -= delta.finish_reason is not None
            yield delta

    async def collect(self) -> list[Delta]:
        """Every choice, whole."""
        whole: dict[int, Delta] = {}
        async for delta in self:
            if whole.setdefault(delta.index, delta) is not delta:
                whole[delta.index].extend(delta)
        return [whole[choice.index] for choice in self.choices]

    async def _submit(self) -> None:
        for choice in self.choices:
            self._tasks.append(asyncio.create_task(self._run(choice)))
            # Yield to the event loop, so that other clients' streams continue.
            await asyncio.sleep(0)
        for choice in self.choices:
            await choice.accepted.wait()
            if self._error:
                raise self._error

    async def _run(self, choice: Choice) -> None:
        request_id = choice.request.request_id
        self._frontend.on_accepted[request_id] = choice.on_accepted
        watch = Stopwatch(self._frontend.request_metrics, len(choice.request.prompt_token_ids))
        try:
            outputs = self._frontend.generate(choice.request)
            try:
                async for output in outputs:
                    choice.accepted.set()  # A wrapper may answer without the engine.
                    delta = choice.read(output)
                    watch.output(len(delta.token_ids), delta.finish_reason)
                    if delta.finish_reason:
                        break
                    await self._deltas.put(delta)
                if output.finish_reason:  # Let wrappers run the code that follows their loops.
                    await anext(outputs, None)
            finally:
                if isinstance(outputs, AsyncGenerator):
                    await outputs.aclose()
        except asyncio.CancelledError:
            watch.aborted()
            raise
        except Exception as error:
            self._error = self._error or error
            choice.accepted.set()
            await self._deltas.put(error)
        else:
            await self._deltas.put(delta)
        finally:
            del self._frontend.on_accepted[request_id]


def _single(request: GenerateRequest, index: int, number: int) -> GenerateRequest:
    seed = request.sampling.seed
    if seed is not None:
        seed = (seed + number + 2**63) % 2**64 - 2**63
    sampling = msgspec.structs.replace(request.sampling, n=1, seed=seed)
    return msgspec.structs.replace(
        request,
        request_id=f"{request.request_id}-{index}",
        call_id=request.request_id,
        session_id=None if request.session_id == "" else request.session_id,
        sampling=sampling,
    )
