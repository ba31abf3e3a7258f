"""The routes that create a message and count a prompt's tokens."""

import asyncio

from fastapi import APIRouter, Request, Response
from msgspec import json

from hookhost_anthropic_api.body import Chat, MessagesBody, read_body
from hookhost_anthropic_api.errors import error_body
from hookhost_anthropic_api.reply import MessageWriter, ping
from hookhost_anthropic_api.schemas import Error, Reply, StreamEvent, TokenCount
from hookhost_anthropic_api.sessions import session_fields
from hookspecs import ApiContext
from hookspecs.validation import openapi_body, openapi_reply


def message_routes(api: ApiContext) -> APIRouter:
    router = APIRouter()
    api.shape_errors("/v1/messages", error_body)
    served = api.config.served_model_name or api.config.model
    takes = openapi_body(MessagesBody)

    async def read(request: Request) -> tuple[MessagesBody, Chat]:
        given = await api.read_body(request)
        return await asyncio.to_thread(read_body, given | session_fields(request.headers, given))

    @router.post("/v1/messages", openapi_extra=takes | openapi_reply(Reply, StreamEvent, Error))
    async def create_message(request: Request) -> Response:
        body, (messages, tools, fields) = await read(request)
        outputs = api.chat(messages, tools, fields=fields, id_prefix="msg_", clamp=True)
        writer = MessageWriter(fields.get("model") or served)
        chunks = writer.events(outputs) if body.stream else writer.whole(outputs)
        return api.reply(chunks, stream=body.stream, summary=writer.summary, keep_alive=ping)

    @router.post(
        "/v1/messages/count_tokens", openapi_extra=takes | openapi_reply(TokenCount, None, Error)
    )
    async def count_tokens(request: Request) -> Response:
        _, (messages, tools, fields) = await read(request)
        tokens = await api.tokenize_chat(messages, tools, fields=fields)
        return Response(json.encode(TokenCount(len(tokens))), media_type="application/json")

    return router
