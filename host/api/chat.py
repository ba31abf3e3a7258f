"""`POST /v1/chat/completions`."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response

from hookspecs import RequestError
from host.api.bodies import Chat, ChatBody, new_id, read_fields, take
from host.api.frontend import Frontend
from host.api.generation import Delta
from host.api.reply import Reply


class ChatReply(Reply):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    prompt_field = "messages"

    def choice_fields(self, delta: Delta) -> dict[str, Any]:
        role = {"role": "assistant"} if delta.first else {}
        odds = (
            self.logprobs.for_chat(delta.token_ids, delta.logprobs) if self.asked.logprobs else None
        )
        key = "delta" if self.asked.stream else "message"
        return {key: {**role, "content": delta.text}, "logprobs": odds}


def chat_routes(frontend: Frontend) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        fields = await read_fields(request, frontend.model_name)
        chat, body = take(fields, Chat), take(fields, ChatBody)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if body.echo:
            raise RequestError("echo is supported only on /v1/completions", "echo")
        generate = body.to_request(
            new_id("chatcmpl"),
            await asyncio.to_thread(chat.encode, frontend.tokenizer),
            fields,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        return ChatReply(frontend, body, [generate])

    return router
