"""Builds a response's output items from a reply's parts, and names each step as an event."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from uuid import uuid4

from pydantic_core import from_json

from hookhost_openai_responses.tools import INPUT, CustomTool, Offer, SearchTool, Toolbox
from hookspecs import Part

Event = tuple[str, dict[str, Any]]

ITEM_TYPES = {"reasoning": "reasoning", "content": "message"}
TEXT_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}
STREAMED = {*TEXT_TYPES, "function_call"}
"""Other items are made of a call's arguments once those are whole."""


class Output:
    """An event holds live objects, so it must be encoded before the next one is made."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self.items: list[dict[str, Any]] = []
        self._open: str | None = None  # The type of the last item, until it is done.
        self._pieces: list[str] = []

    def add(self, part: Part) -> Iterator[Event]:
        if part.kind == "call":
            yield from self._begin_call(self._toolbox.find(part.text))
            return
        if part.kind != "arguments" and self._open != ITEM_TYPES[part.kind]:
            yield from self._begin_text(ITEM_TYPES[part.kind])
        self._pieces.append(part.text)
        if self._open in STREAMED:
            yield self._text_event("delta", {"delta": part.text})

    def finish(self, status: str) -> Iterator[Event]:
        if not self.items:
            yield from self._begin_text("message")
        yield from self._end(status)

    def _begin(self, kind: str, prefix: str, fields: dict[str, Any]) -> Iterator[Event]:
        yield from self._end("completed")
        self._open, self._pieces = kind, []
        self.items.append(
            {"type": kind, "id": prefix + uuid4().hex, "status": "in_progress", **fields}
        )
        yield self._item_event("added")

    def _begin_call(self, offer: Offer) -> Iterator[Event]:
        call = {"call_id": f"call_{uuid4().hex}"}
        named = (
            call
            | {"name": offer.name}
            | ({"namespace": offer.namespace} if offer.namespace else {})
        )
        match offer.tool:
            case CustomTool():
                return self._begin("custom_tool_call", "ctc_", named | {"input": ""})
            case SearchTool():
                return self._begin(
                    "tool_search_call", "tsc_", call | {"execution": "client", "arguments": {}}
                )
        return self._begin("function_call", "fc_", named | {"arguments": ""})

    def _begin_text(self, kind: str) -> Iterator[Event]:
        part: dict[str, Any] = {"type": TEXT_TYPES[kind], "text": ""}
        if kind == "message":
            yield from self._begin(kind, "msg_", {"role": "assistant", "content": []})
            part |= {"annotations": [], "logprobs": []}
        else:
            yield from self._begin(kind, "rs_", {"summary": [], "content": []})
        self.items[-1]["content"].append(part)
        yield "content_part.added", self._place() | {"content_index": 0, "part": part}

    def _end(self, status: str) -> Iterator[Event]:
        if not self._open:
            return
        item, text = self.items[-1], "".join(self._pieces)
        if self._open == "function_call":
            item["arguments"] = text
            yield self._text_event("done", {"name": item["name"], "arguments": text})
        elif self._open == "custom_tool_call":
            item["input"] = text = _input_of(text)
            yield "custom_tool_call_input.delta", self._place() | {"delta": text}
            yield "custom_tool_call_input.done", self._place() | {"input": text}
        elif self._open == "tool_search_call":
            item["arguments"] = _as_object(text)
        else:
            [part] = item["content"]
            part["text"] = text
            yield self._text_event("done", {"text": text})
            yield "content_part.done", self._place() | {"content_index": 0, "part": part}
        item["status"], self._open = status, None
        yield self._item_event("done")

    def _text_event(self, step: str, fields: dict[str, Any]) -> Event:
        kind = self.items[-1]["type"]
        if kind == "function_call":
            return f"function_call_arguments.{step}", self._place() | fields
        logprobs: dict[str, Any] = {"logprobs": []} if kind == "message" else {}
        return f"{TEXT_TYPES[kind]}.{step}", self._place() | {
            "content_index": 0
        } | fields | logprobs

    def _item_event(self, step: str) -> Event:
        return f"output_item.{step}", {"output_index": len(self.items) - 1, "item": self.items[-1]}

    def _place(self) -> dict[str, Any]:
        return {"item_id": self.items[-1]["id"], "output_index": len(self.items) - 1}


def _as_object(arguments: str) -> dict[str, Any]:
    """They may have been cut short."""
    with suppress(ValueError):
        return dict(from_json(arguments, allow_partial="trailing-strings"))
    return {}


def _input_of(arguments: str) -> str:
    """A call that was not enforced may have other arguments, and the tool then gets them all."""
    values = _as_object(arguments)
    if values.keys() <= {INPUT} and isinstance(text := values.get(INPUT, ""), str):
        return text
    return arguments
