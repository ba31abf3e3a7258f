"""A response, whole or as events."""

import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing
from itertools import count
from typing import Any

from msgspec import json

from hookhost_openai_responses.body import ResponseBody
from hookhost_openai_responses.items import Item
from hookhost_openai_responses.output import Event, Output
from hookhost_openai_responses.store import Store
from hookhost_openai_responses.tools import HostedTool, Toolbox
from hookspecs import ChatOutput, RequestError, Usage

ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "store",
    "text",
    "tool_choice",
)
CUT_BY = {"length": {"reason": "max_output_tokens"}, "abort": {"reason": None}}


class ResponseWriter:
    def __init__(
        self,
        body: ResponseBody,
        rest: Mapping[str, Any],
        model: str,
        inputs: list[Item],
        toolbox: Toolbox,
        store: Store,
    ) -> None:
        self._body = body
        self._rest = rest
        self._model = model
        self._inputs = inputs
        self._store = store
        self._output = Output(toolbox)
        self._numbers = count()
        self._response: dict[str, Any] = {}
        self._usage: Usage | None = None

    async def whole(self, outputs: AsyncGenerator[ChatOutput]) -> AsyncGenerator[bytes]:
        async with aclosing(self._read(outputs)) as events:
            async for _ in events:
                pass
        yield json.encode(self._response)

    async def events(self, outputs: AsyncGenerator[ChatOutput]) -> AsyncGenerator[bytes]:
        try:
            async with aclosing(self._read(outputs)) as events:
                async for name, fields in events:
                    yield self._encode(name, fields)
        except Exception as error:
            if self._response:  # The status has gone out, so the error must become an event.
                code = "server_error"
                if isinstance(error, RequestError) and error.status < 500:
                    code = error.code or "invalid_prompt"
                self._response["status"] = "failed"
                self._response["error"] = {"code": code, "message": str(error)}
                yield self._encode("failed", {"response": self._response})
            raise

    def keep_alive(self) -> bytes:
        """An event, since Codex does not count a comment as a sign of life."""
        return self._encode("in_progress", {"response": self._response})

    def summary(self) -> str:
        if not (usage := self._usage):
            return ""
        return f"{self._response['id']}, {usage.prompt_tokens}+{usage.output_tokens} tokens"

    async def _read(self, outputs: AsyncGenerator[ChatOutput]) -> AsyncGenerator[Event]:
        with self._body.naming_fields():
            async with aclosing(outputs):
                async for output in outputs:
                    self._usage = output.usage
                    for event in self._add(output) if self._response else self._begin(output):
                        yield event

    def _begin(self, accepted: ChatOutput) -> Iterator[Event]:
        sampling = accepted.request.sampling
        self._response = {
            "id": accepted.request.call_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model,
            "status": "in_progress",
            "output": self._output.items,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "truncation": "disabled",
            "tools": [tool for tool in self._body.tools if not isinstance(tool, HostedTool)],
            "temperature": float(self._rest.get("temperature", sampling.temperature)),
            "top_p": float(self._rest.get("top_p", sampling.top_p)),
        } | {name: getattr(self._body, name) for name in ECHOED}
        for name in "created", "in_progress":
            yield name, {"response": self._response}

    def _add(self, output: ChatOutput) -> Iterator[Event]:
        self._response = {**output.extensions, **self._response}
        for part in output.parts:
            yield from self._output.add(part)
        if not output.finish_reason:
            return
        cut = CUT_BY.get(output.finish_reason)
        status = "incomplete" if cut else "completed"
        yield from self._output.finish(status)
        usage = _usage(output.usage)
        self._response |= {"status": status, "incomplete_details": cut, "usage": usage}
        if self._body.store:
            self._store.add(self._response, self._inputs)
        yield status, {"response": self._response}

    def _encode(self, name: str, fields: dict[str, Any]) -> bytes:
        head = {"type": f"response.{name}", "sequence_number": next(self._numbers)}
        return b"event: response.%b\ndata: %b\n\n" % (name.encode(), json.encode(head | fields))


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
    }
