"""Sends a generation to its client, whole or as events, and aborts it if the client leaves."""

import asyncio
import time
from collections import ChainMap
from collections.abc import AsyncIterator, Sequence
from typing import Any

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from hookspecs import GenerateRequest, RequestError
from host.api.bodies import GenerationBody
from host.api.errors import error_response, explain, json_response
from host.api.frontend import Frontend
from host.api.generation import Delta, Generation
from host.api.logprobs import LogprobWriter

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


class Reply(Response):
    """A route gives the names of its objects and the fields of a choice."""

    whole_object: str
    chunk_object: str
    prompt_field = "prompt"

    def __init__(
        self, frontend: Frontend, body: GenerationBody, requests: Sequence[GenerateRequest]
    ) -> None:
        super().__init__()
        self.asked = body
        self.generation = Generation(frontend, requests)
        self.logprobs = LogprobWriter(frontend.tokenizer, body.return_tokens_as_token_ids)
        self._head = {
            "id": requests[0].request_id,
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": frontend.model_name,
        }

    def choice_fields(self, delta: Delta) -> dict[str, Any]:
        raise NotImplementedError

    def prompt_of(self, delta: Delta) -> Sequence[int]:
        return self.generation.choices[delta.index].request.prompt_token_ids

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with asyncio.TaskGroup() as tasks:
            sending = tasks.create_task(self._send(scope, receive, send))
            # The body has been read, so this is the disconnect, or the end of the response.
            leaving = tasks.create_task(_await(receive))
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            sending.cancel()
            leaving.cancel()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with self.generation:
                if self.asked.stream:
                    return await self._stream(send)
                deltas = await self.generation.collect()
            response = json_response({**self._object(*deltas), "usage": self._usage()})
        except Exception as error:
            if isinstance(error, RequestError):
                error.field = self._as_sent(error.field)
            response = error_response(error)
        return await response(scope, receive, send)

    def _as_sent(self, field: str | None) -> str | None:
        """The client's name for a field of the engine's request."""
        if field == "max_tokens" and self.asked.max_completion_tokens is not None:
            return "max_completion_tokens"
        return self.prompt_field if field == "prompt" else field

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        async for event in self._events():
            data = b"data: %b\n\n" % msgspec.json.encode(event)
            await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _events(self) -> AsyncIterator[dict[str, Any]]:
        options = self.asked.stream_options
        try:
            async for delta in self.generation:
                event = self._object(delta)
                if options.include_usage:
                    event["usage"] = self._usage() if options.continuous_usage_stats else None
                yield event
            if options.include_usage:
                yield {**self._object(), "usage": self._usage()}
        except Exception as error:  # The status has gone out, so the error is an event.
            yield explain(error)[1]

    def _object(self, *deltas: Delta) -> dict[str, Any]:
        """Where the choices' extensions differ, the first choice's stand."""
        extensions = ChainMap(*(delta.extensions for delta in deltas if delta.extensions))
        return {**extensions, **self._head, "choices": [self._choice(delta) for delta in deltas]}

    def _choice(self, delta: Delta) -> dict[str, Any]:
        choice = {
            "index": delta.index,
            **self.choice_fields(delta),
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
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
        leaders = self.generation.leaders
        prompt = sum(len(choice.request.prompt_token_ids) for choice in leaders)
        generated = sum(choice.generated for choice in self.generation.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(c.cached_tokens for c in leaders)},
        }


async def _await(receive: Receive) -> None:
    await receive()
