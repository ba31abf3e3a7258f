"""`POST /v1/chat/completions`."""

from collections import Counter
from functools import cached_property
from typing import Any

from fastapi import APIRouter, Request, Response

from hookspecs import RequestError
from hookspecs.generate import NumLogprobs
from host.api.choices import ChoicesReply
from host.api.fields import BodyReader, Fields
from host.api.openapi import takes
from host.frontend.bodies import GenerationBody, new_id
from host.frontend.conversation import Chat
from host.frontend.frontend import Frontend
from host.frontend.generation import Delta


class ChatBody(GenerationBody, frozen=True, kw_only=True):
    """It comes with the fields of `Chat`."""

    logprobs: bool = False
    top_logprobs: NumLogprobs = 0


class ChatReply(ChoicesReply):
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
        """In a stream, the first may go on with the arguments of an earlier chunk's call."""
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


def chat_routes(frontend: Frontend, bodies: BodyReader) -> APIRouter:
    router = APIRouter()

    def prepare(fields: Fields) -> ChatReply:
        chat, body = fields.take(Chat), fields.take(ChatBody, frontend.defaults.sampling)
        extensions = fields.rest()
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        with body.naming_fields("messages"):
            prompt = chat.prompt(frontend, body.constraint())
        request = body.to_request(
            frontend,
            new_id("chatcmpl-"),
            prompt.token_ids,
            extensions,
            logprobs=body.top_logprobs if body.logprobs else None,
            structured_outputs=prompt.constraint,
        )
        return ChatReply(frontend, body, [request], [prompt.markup])

    @router.post("/v1/chat/completions", openapi_extra=takes(Chat, ChatBody))
    async def chat_completions(request: Request) -> Response:
        return await bodies.read(request, prepare)

    return router
