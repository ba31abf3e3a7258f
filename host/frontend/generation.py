"""Runs the choices of one call concurrently."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Self

import msgspec

from hookspecs import GenerateRequest, Usage
from host.frontend.backlog import Backlog
from host.frontend.choice import Choice, Delta
from host.frontend.frontend import Frontend
from host.frontend.markup import PLAIN, Markup
from host.frontend.prompts import name_prompt
from host.frontend.queue_limit import require_small_settings
from host.frontend.request_metrics import Stopwatch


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
        park = partial(frontend.engine.park_call, requests[0].request_id) if streamed else None
        self._patience = (streamed and frontend.config.sse_keep_alive_interval) or None
        self._deltas = Backlog(park, frontend.config.max_num_seqs)
        self._room.callback(self._deltas.close)
        self._error: Exception | None = None
        self._left = False
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=sum(len(choice.request.prompt_token_ids) for choice in self.leaders),
            cached_tokens=sum(choice.cached_tokens for choice in self.leaders),
            output_tokens=sum(choice.generated for choice in self.choices),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in self.choices),
            accepted_prediction_tokens=sum(one.prediction.accepted for one in self.choices),
            rejected_prediction_tokens=sum(one.prediction.rejected for one in self.choices),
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
        self._deltas.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._left = True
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

    async def collect(self, on_finish: Callable[[], object] = lambda: None) -> list[Delta]:
        """Every choice, whole."""
        whole: dict[int, Delta] = {}
        async for delta in self:
            if whole.setdefault(delta.index, delta) is not delta:
                whole[delta.index].extend(delta)
            if delta.finish_reason:
                on_finish()
        return [whole[choice.index] for choice in self.choices]

    async def _submit(self) -> None:
        for choice in self.choices:
            self._tasks.append(asyncio.create_task(self._run(choice)))
            # Yield to the event loop, so that other clients' streams continue.
            await asyncio.sleep(0)
            if self._error:
                raise self._error
        # A stream must begin before it can send keep-alives. A later refusal then ends it.
        with suppress(TimeoutError):
            async with asyncio.timeout(self._patience):
                for choice in self.choices:
                    await choice.accepted.wait()
                    if self._error:
                        break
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
            if len(self.leaders) > 1:
                number = sum(leader.index <= choice.index for leader in self.leaders) - 1
                name_prompt(error, number, len(self.leaders))
            self._error = self._error or error
            choice.accepted.set()
            if not self._left:  # A wrapper's clean-up may raise in place of the cancellation.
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
