"""`POST /v1/chat/completions`."""

from collections import Counter
from functools import cached_property
from typing import Any

from fastapi import APIRouter, Request, Response

from hookspecs.validation import openapi_body, openapi_reply
from host.api.body import read_body
from host.api.choices import Choices
from host.api.schemas import ChatChunk, ChatCompletion
from host.frontend.bodies import new_id
from host.frontend.chat import ChatBody, prepare_chat
from host.frontend.choice import Delta
from host.frontend.conversation import Chat
from host.frontend.fields import Fields
from host.frontend.frontend import Frontend


class ChatChoices(Choices):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    prompt_field = "messages"

    @cached_property
    def _calls_of(self) -> Counter[int]:
        """How many calls each choice has begun."""
        return Counter()

    def choice_fields(self, delta: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant"} if delta.first else {}
        message["content"] = delta.text
        if reasoning := delta.joined("reasoning"):  # Clients know it by either name.
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls := self._calls(delta):
            message |= {"content": delta.text or None, "tool_calls": calls}
        logprobs = (
            self.logprobs.for_chat(delta.token_ids, delta.logprobs) if self.asked.logprobs else None
        )
        fields = {"delta" if self.asked.stream else "message": message, "logprobs": logprobs}
        if delta.finish_reason == "stop" and self._calls_of[delta.index]:
            return {**fields, "finish_reason": "tool_calls"}
        return fields

    def _calls(self, delta: Delta) -> list[dict[str, Any]]:
        """In a stream, the first may continue the arguments of a call from an earlier chunk."""
        calls: dict[int, dict[str, Any]] = {}
        for kind, text in delta.parts:
            if kind == "call":
                function = {"name": text, "arguments": ""}
                self._calls_of[delta.index] += 1
                call: dict[str, Any] = {
                    "id": new_id("call_"),
                    "type": "function",
                    "function": function,
                }
                calls[self._calls_of[delta.index] - 1] = call
            elif kind == "arguments":
                number = self._calls_of[delta.index] - 1
                call = calls.setdefault(number, {"function": {"arguments": ""}})
                call["function"]["arguments"] += text
        if self.asked.stream:
            return [{"index": number, **call} for number, call in calls.items()]
        return list(calls.values())


def chat_routes(frontend: Frontend) -> APIRouter:
    router = APIRouter()

    def prepare(fields: Fields) -> Response:
        body, request, markup = prepare_chat(frontend, "chatcmpl-", fields)
        return ChatChoices(frontend, body, [request], [markup]).reply()

    schema = openapi_body(Chat, ChatBody) | openapi_reply(ChatCompletion, ChatChunk)

    @router.post("/v1/chat/completions", openapi_extra=schema)
    async def chat_completions(request: Request) -> Response:
        return await read_body(frontend, request, prepare)

    return router
