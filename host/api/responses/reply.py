"""A response, whole or as events."""

import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Any

from hookspecs import GenerateRequest
from host.api.errors import explain
from host.api.reply import Reply, event
from host.api.responses.body import ResponseBody
from host.api.responses.items import Item
from host.api.responses.output import Event, Output
from host.api.responses.store import Store
from host.frontend.frontend import Frontend
from host.frontend.generation import Delta
from host.frontend.reply_parser import Markup

ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "store",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
)
CUT_BY = {"length": {"reason": "max_output_tokens"}, "abort": {"reason": None}}


class ResponseReply(Reply):
    prompt_field = "input"

    def __init__(
        self,
        frontend: Frontend,
        body: ResponseBody,
        request: GenerateRequest,
        markup: Markup,
        inputs: list[Item],
        store: Store,
    ) -> None:
        super().__init__(frontend, body, [request], [markup])
        self._inputs = inputs
        self._store = store if body.store else None
        self._output = Output()
        self._numbers = count()
        self._response: dict[str, Any] = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": frontend.model_name,
            "status": "in_progress",
            "output": self._output.items,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "truncation": "disabled",
        } | {name: getattr(body, name) for name in ECHOED}

    async def whole(self, deltas: list[Delta]) -> dict[str, Any]:
        deque(self._take_in(deltas[0]), maxlen=0)
        return self._response

    async def events(self) -> AsyncIterator[bytes]:
        for name in "created", "in_progress":
            yield self._encode(name, {"response": self._response})
        try:
            async for delta in self.generation:
                for name, fields in self._take_in(delta):
                    yield self._encode(name, fields)
        except Exception as error:
            status, body = explain(error)
            code = "invalid_prompt" if status < 500 else "server_error"
            self._response["status"] = "failed"
            self._response["error"] = {"code": code, "message": body["error"]["message"]}
            yield self._encode("failed", {"response": self._response})

    def _take_in(self, delta: Delta) -> Iterator[Event]:
        self._response = {**delta.extensions, **self._response}
        for part in delta.parts:
            yield from self._output.add(part)
        if not delta.finish_reason:
            return
        cut = CUT_BY.get(delta.finish_reason)
        status = "incomplete" if cut else "completed"
        yield from self._output.finish(status)
        self._response |= {"status": status, "incomplete_details": cut, "usage": self._usage()}
        if self._store:
            self._store.add(self._response, self._inputs)
        yield status, {"response": self._response}

    def _encode(self, name: str, fields: dict[str, Any]) -> bytes:
        head = {"type": f"response.{name}", "sequence_number": next(self._numbers)}
        return f"event: response.{name}\n".encode() + event(head | fields)

    def _usage(self) -> dict[str, Any]:
        usage = self.usage()
        return {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.generated,
        }
