"""A message, whole or as events."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from msgspec import json

from hookhost_anthropic_api.blocks import Blocks, Event
from hookhost_anthropic_api.errors import error_body
from hookspecs import ChatOutput, RequestError, Usage


class MessageWriter:
    def __init__(self, model: str) -> None:
        self._model = model
        self._blocks = Blocks()
        self._message: dict[str, Any] = {}
        self._usage: Usage | None = None

    async def whole(self, outputs: AsyncGenerator[ChatOutput]) -> AsyncGenerator[bytes]:
        async with aclosing(self._read(outputs)) as events:
            async for _ in events:
                pass
        yield json.encode(self._message)

    async def events(self, outputs: AsyncGenerator[ChatOutput]) -> AsyncGenerator[bytes]:
        try:
            async with aclosing(self._read(outputs)) as events:
                async for event in events:
                    yield _encode(event)
        except Exception as error:
            if self._message:  # The status has gone out, so the error must become an event.
                yield _encode(error_body(error))
            raise

    def summary(self) -> str:
        if not (usage := self._usage):
            return ""
        return f"{self._message['id']}, {usage.prompt_tokens}+{usage.output_tokens} tokens"

    async def _read(self, outputs: AsyncGenerator[ChatOutput]) -> AsyncGenerator[Event]:
        async with aclosing(outputs):
            async for output in outputs:
                self._usage = output.usage
                for event in self._add(output) if self._message else [self._start(output)]:
                    yield event

    def _start(self, accepted: ChatOutput) -> Event:
        self._message = {
            "id": accepted.request.call_id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": self._blocks.content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(accepted.usage),
        }
        return {"type": "message_start", "message": self._message}

    def _add(self, output: ChatOutput) -> Iterator[Event]:
        self._message = {**output.extensions, **self._message}
        for part in output.parts:
            yield from self._blocks.add(part)
        if not output.finish_reason:
            return
        yield from self._blocks.stop()
        reason, usage = self._stop_reason(output), _usage(output.usage)
        sequence = output.stop_reason if reason == "stop_sequence" else None
        ending = {"stop_reason": reason, "stop_sequence": sequence}
        self._message |= {**ending, "usage": usage}
        yield {**output.extensions, "type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}

    def _stop_reason(self, output: ChatOutput) -> str:
        if output.finish_reason == "abort":  # No stop reason says so, and clients retry this.
            raise RequestError("the server aborted the request", status=503)
        if output.finish_reason == "length":
            has_limit = output.request.sampling.max_tokens is not None
            return "max_tokens" if has_limit else "model_context_window_exceeded"
        if any(block["type"] == "tool_use" for block in self._blocks.content):
            return "tool_use"
        return "stop_sequence" if isinstance(output.stop_reason, str) else "end_turn"


def ping() -> bytes:
    return _encode({"type": "ping"})


def _encode(event: Event) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), json.encode(event))


def _usage(usage: Usage) -> dict[str, Any]:
    """The three kinds of input add up to the prompt. Caching is free, so none counts as written."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
