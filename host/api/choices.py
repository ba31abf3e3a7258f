"""The shape that completions and chat completions share: a list of choices."""

import asyncio
import time
from collections import ChainMap
from collections.abc import AsyncIterator, Sequence
from typing import Any

import msgspec

from hookspecs import GenerateRequest, RequestError
from host.api.errors import explain
from host.api.reply import Reply, event
from host.frontend.bodies import GenerationBody
from host.frontend.frontend import Frontend
from host.frontend.generation import Delta
from host.frontend.logprobs import LogprobWriter
from host.frontend.reply_parser import Markup

MAX_HELD_LOGPROBS = 2**23


class ChoicesReply(Reply):
    """A route gives the names of its objects and the fields of a choice."""

    whole_object: str
    chunk_object: str

    def __init__(
        self,
        frontend: Frontend,
        body: GenerationBody,
        requests: Sequence[GenerateRequest],
        markups: Sequence[Markup] = (),
    ) -> None:
        super().__init__(frontend, body, requests, markups)
        held = sum(_most_logprobs(one, frontend.validator.max_model_len) for one in requests)
        if held > MAX_HELD_LOGPROBS and not body.stream:
            problem = f"the reply could hold {held} logprobs, and the limit is {MAX_HELD_LOGPROBS}"
            raise RequestError(f"{problem}; stream it, or ask for fewer tokens", "logprobs")
        self._heavy = held > 0
        self.logprobs = LogprobWriter(frontend.tokenizer, body.return_tokens_as_token_ids)
        self._head = {
            "id": self.id,
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": frontend.model_name,
        }

    def choice_fields(self, delta: Delta) -> dict[str, Any]:
        raise NotImplementedError

    def prompt_of(self, delta: Delta) -> Sequence[int]:
        return self.generation.choices[delta.index].request.prompt_token_ids

    async def whole(self, deltas: list[Delta]) -> dict[str, Any]:
        return {**await self._made(self._heavy, deltas), "usage": self._usage()}

    async def events(self) -> AsyncIterator[bytes]:
        options = self.asked.stream_options
        try:
            with self.asked.naming_fields(self.prompt_field):
                async for delta in self.generation:
                    chunk = await self._made(bool(delta.prompt_logprobs), [delta])
                    if options.include_usage or options.continuous_usage_stats:
                        chunk["usage"] = self._usage() if options.continuous_usage_stats else None
                    yield event(chunk)
            if options.include_usage:
                yield event({**self._object([]), "usage": self._usage()})
        except Exception as error:
            yield event(explain(error)[1])
        yield b"data: [DONE]\n\n"

    async def _made(self, heavy: bool, deltas: list[Delta]) -> dict[str, Any]:
        """Many logprobs take seconds to write, and other clients' streams must go on."""
        return await asyncio.to_thread(self._object, deltas) if heavy else self._object(deltas)

    def _object(self, deltas: list[Delta]) -> dict[str, Any]:
        """Where the choices' extensions differ, the first choice's stand."""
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
        usage = self.usage()
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


def _most_logprobs(request: GenerateRequest, context: int) -> int:
    sampling, prompt = request.sampling, min(len(request.prompt_token_ids), context)
    reply = context - prompt if sampling.max_tokens is None else min(sampling.max_tokens, context)
    spans = (prompt, sampling.prompt_logprobs), (reply, sampling.logprobs)
    return sampling.n * sum(length * (top + 1) for length, top in spans if top is not None)
