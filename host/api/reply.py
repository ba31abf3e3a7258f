"""Sends a generation to its client, whole or as events, and aborts it if the client leaves."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

import msgspec
from fastapi import Response
from msgspec.structs import asdict
from starlette.types import Receive, Scope, Send

from hookspecs import GenerateRequest, RequestError
from host.api.errors import error_response, json_response
from host.api.middleware.trace import current_trace
from host.frontend.bodies import GenerationBody
from host.frontend.frontend import Frontend
from host.frontend.generation import Delta, Generation
from host.frontend.reply_parser import Markup

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]
MAX_SETTINGS_BYTES, MAX_COPIES = 2**22, 16


class Usage(NamedTuple):
    prompt: int
    cached: int
    generated: int
    reasoning: int


class Reply(Response):
    """A route gives the reply's shape. It may be made on any thread."""

    prompt_field = "prompt"

    def __init__(
        self,
        frontend: Frontend,
        body: GenerationBody,
        requests: Sequence[GenerateRequest],
        markups: Sequence[Markup] = (),
    ) -> None:
        super().__init__()
        _require_light(requests[0], len(requests) * body.n)
        self.id = requests[0].request_id
        self.asked = body
        self.generation = Generation(frontend, requests, markups, body.stream)
        self._queue_limit = frontend.queue_limit

    async def whole(self, deltas: list[Delta]) -> dict[str, Any]:
        raise NotImplementedError

    def events(self) -> AsyncIterator[bytes]:
        """The status has gone out by now, so an error must become an event."""
        raise NotImplementedError

    def usage(self) -> Usage:
        leaders, choices = self.generation.leaders, self.generation.choices
        return Usage(
            sum(len(choice.request.prompt_token_ids) for choice in leaders),
            sum(choice.cached_tokens for choice in leaders),
            sum(choice.generated for choice in choices),
            sum(choice.reasoning_tokens for choice in choices),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with asyncio.TaskGroup() as tasks:
            sending = tasks.create_task(self._send(scope, receive, send))
            # The body has been read, so this is the disconnect, or the end of the response.
            leaving = tasks.create_task(_await(receive))
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            sending.cancel()
            leaving.cancel()
        usage = self.usage()
        current_trace.get().notes.append(f"{self.id}, {usage.prompt}+{usage.generated} tokens")

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with (
                self.asked.naming_fields(self.prompt_field),
                self._queue_limit.take(len(self.generation.choices)),
            ):
                async with self.generation:
                    if self.asked.stream:
                        return await self._stream(send)
                    deltas = await self.generation.collect()
            response = json_response(await self.whole(deltas))
        except Exception as error:
            response = error_response(error)
        return await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        async for data in self.events():
            await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body"})


def _require_light(request: GenerateRequest, choices: int) -> None:
    """Each choice takes its own copy of these to the engine."""
    settings = [*request.extensions.items(), *asdict(request.sampling).items()]
    settings.append(("cache_salt", request.cache_salt))
    sizes = [(len(msgspec.json.encode(one)), one[0]) for one in settings]
    size = sum(length for length, _ in sizes)
    limit = MAX_SETTINGS_BYTES * MAX_COPIES // max(choices, MAX_COPIES)
    if size > limit:
        problem = f"the fields apart from the prompt take {size} bytes"
        raise RequestError(
            f"{problem}, and the limit for {choices} choice(s) is {limit}", max(sizes)[1][:80]
        )


def event(data: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


async def _await(receive: Receive) -> None:
    await receive()
