"""The shape that completions and chat completions share: a list of choices."""

import time
from collections import ChainMap
from collections.abc import AsyncIterator, Sequence
from typing import Any

from hookspecs import GenerateRequest
from host.api.bodies import GenerationBody
from host.api.errors import explain
from host.api.frontend import Frontend
from host.api.generation import Delta
from host.api.logprobs import LogprobWriter
from host.api.markup import Markup
from host.api.reply import Reply, event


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

    def whole(self, deltas: list[Delta]) -> dict[str, Any]:
        return {**self._object(*deltas), "usage": self._usage()}

    async def events(self) -> AsyncIterator[bytes]:
        options = self.asked.stream_options
        try:
            async for delta in self.generation:
                chunk = self._object(delta)
                if options.include_usage:
                    chunk["usage"] = self._usage() if options.continuous_usage_stats else None
                yield event(chunk)
            if options.include_usage:
                yield event(self.whole([]))
        except Exception as error:
            yield event(explain(error)[1])
        yield b"data: [DONE]\n\n"

    def _object(self, *deltas: Delta) -> dict[str, Any]:
        """Where the choices' extensions differ, the first choice's stand."""
        extensions = ChainMap(*(delta.extensions for delta in deltas if delta.extensions))
        return {**extensions, **self._head, "choices": [self._choice(delta) for delta in deltas]}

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
            odds = self.logprobs.for_prompt(self.prompt_of(delta), delta.prompt_logprobs)
            choice["prompt_logprobs"] = odds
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
