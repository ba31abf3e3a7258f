"""A hookhost plugin that adds a route, which summarizes a text."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TYPE_CHECKING

import msgspec

from hookspecs import ApiContext, Count, Plugin, hookimpl
from hookspecs.validation import convert, openapi_body

if TYPE_CHECKING:
    from fastapi import APIRouter


class Body(msgspec.Struct, forbid_unknown_fields=True):
    text: str
    max_tokens: Count = 64
    session_id: str | None = None  # `read_body` fills these two from the session headers.
    session_final: bool = False


class Summarize(Plugin):
    """Summarize a text at POST /my_plugin/summarize."""

    requires_api = (1, 1)

    @hookimpl
    def host_routes(self, api: ApiContext) -> "APIRouter":
        from fastapi import APIRouter, Request, Response  # Only the API process needs it.

        router = APIRouter()

        @router.post("/my_plugin/summarize", openapi_extra=openapi_body(Body))
        async def summarize(request: Request) -> Response:
            body = convert(await api.read_body(request), Body)
            # Unlike a plain response, this aborts the generation if the client disconnects.
            return api.reply(summary(api, body), stream=False)

        return router


async def summary(api: ApiContext, body: Body) -> AsyncGenerator[bytes]:
    fields = msgspec.structs.asdict(body)
    messages = [{"role": "user", "content": f"Summarize this text:\n\n{fields.pop('text')}"}]
    text = ""
    async with aclosing(api.chat(messages, fields=fields)) as outputs:
        async for output in outputs:
            text += "".join(part.text for part in output.parts if part.kind == "content")
    yield msgspec.json.encode({"summary": text, "usage": output.usage})
