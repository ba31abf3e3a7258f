"""The shape that completions and chat completions share: a list of choices."""

import asyncio
import time
from collections import ChainMap
from collections.abc import AsyncGenerator, Sequence
from functools import partial
from typing import Any

import msgspec

from hookspecs import GenerateRequest, RequestError
from host.api.errors import explain
from host.api.reply import Reply
from host.common.thread_pools import SizedPools
from host.frontend.bodies import GenerationBody
from host.frontend.choice import Delta
from host.frontend.frontend import Frontend
from host.frontend.generation import Generation
from host.frontend.logprobs import LogprobWriter
from host.frontend.markup import Markup

MAX_HELD_LOGPROBS, FEW_LOGPROBS = 2**23, 2**7
ENCODERS = SizedPools(large_from=2**17)
DONE = b"data: [DONE]\n\n"


class Choices:
    """A route supplies its object names and a choice's fields. Any thread may construct it."""

    whole_object: str
    chunk_object: str
    prompt_field = "prompt"

    def __init__(
        self,
        frontend: Frontend,
        body: GenerationBody,
        requests: Sequence[GenerateRequest],
        markups: Sequence[Markup] = (),
    ) -> None:
        self.id = requests[0].request_id
        self.asked = body
        self.generation = Generation(frontend, requests, markups, body.stream)
        held = sum(_most_logprobs(one, frontend.validator.max_model_len) for one in requests)
        if held > MAX_HELD_LOGPROBS and not body.stream:
            problem = f"the reply could hold {held} logprobs, and the limit is {MAX_HELD_LOGPROBS}"
            raise RequestError(f"{problem}; stream it, or ask for fewer tokens", "logprobs")
        self.logprobs = LogprobWriter(frontend.tokenizer, body.return_tokens_as_token_ids)
        self._interval = frontend.config.sse_keep_alive_interval
        self._head = {
            "id": self.id,
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": requests[0].variant or frontend.model_name,
        }

    def reply(self) -> Reply:
        chunks = self._events() if self.asked.stream else self._whole()
        return Reply(chunks, self.asked.stream, self._summary, self._interval)

    def choice_fields(self, delta: Delta) -> dict[str, Any]:
        raise NotImplementedError

    def prompt_of(self, delta: Delta) -> Sequence[int]:
        return self.generation.choices[delta.index].request.prompt_token_ids

    async def _whole(self) -> AsyncGenerator[bytes]:
        with self.asked.naming_fields(self.prompt_field):
            async with self.generation:
                deltas = await self.generation.collect()
        yield msgspec.json.encode({**await self._made(deltas), "usage": self._usage()})

    async def _events(self) -> AsyncGenerator[bytes]:
        options, begun = self.asked.stream_options, False
        try:
            with self.asked.naming_fields(self.prompt_field):
                async with self.generation:
                    begun = True
                    yield b""
                    async for delta in self.generation:
                        yield await self._chunk(delta)
        except Exception as error:
            if begun:  # The status has been sent, so the error must become an event.
                yield _event(explain(error)[1]) + DONE
            raise
        if options.include_usage:
            yield _event({**self._object([]), "usage": self._usage()})
        yield DONE

    async def _chunk(self, delta: Delta) -> bytes:
        options = self.asked.stream_options
        chunk = await self._made([delta])
        if options.include_usage or options.continuous_usage_stats:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return _event(chunk)

    def _summary(self) -> str:
        usage = self.generation.usage
        return f"{self.id}, {usage.prompt_tokens}+{usage.output_tokens} tokens"

    async def _made(self, deltas: list[Delta]) -> dict[str, Any]:
        """Runs large encodings on a thread: many logprobs take seconds, and would stall streams."""
        if (size := sum(delta.num_logprobs for delta in deltas)) < FEW_LOGPROBS:
            return self._object(deltas)
        return await asyncio.wrap_future(ENCODERS.submit(size, partial(self._object, deltas)))

    def _object(self, deltas: list[Delta]) -> dict[str, Any]:
        """Where the choices' extensions differ, the first choice's win."""
        extensions = ChainMap(*(delta.extensions for delta in deltas if delta.extensions))
        choices = [msgspec.Raw(msgspec.json.encode(self._choice(delta))) for delta in deltas]
        return {**extensions, **self._head, "choices": choices}

    def _choice(self, delta: Delta) -> dict[str, Any]:
        choice = {
            "index": delta.index,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            **self.choice_fields(delta),
        }
        if self.asked.return_token_ids:
            choice["token_ids"] = delta.token_ids
            if delta.first:
                choice["prompt_token_ids"] = self.prompt_of(delta)
        if self.asked.prompt_logprobs is not None and delta.prompt_logprobs is not None:
            logprobs = self.logprobs.for_prompt(self.prompt_of(delta), delta.prompt_logprobs)
            choice["prompt_logprobs"] = logprobs
        return choice

    def _usage(self) -> dict[str, Any]:
        usage = self.generation.usage
        details = {"reasoning_tokens": usage.reasoning_tokens}
        if usage.accepted_prediction_tokens or usage.rejected_prediction_tokens:
            details["accepted_prediction_tokens"] = usage.accepted_prediction_tokens
            details["rejected_prediction_tokens"] = usage.rejected_prediction_tokens
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": details,
        }


def _event(data: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


def _most_logprobs(request: GenerateRequest, context: int) -> int:
    sampling, prompt = request.sampling, min(len(request.prompt_token_ids), context)
    reply = context - prompt if sampling.max_tokens is None else min(sampling.max_tokens, context)
    spans = (prompt, sampling.prompt_logprobs), (reply, sampling.logprobs)
    return sampling.n * sum(length * (top + 1) for length, top in spans if top is not None)
