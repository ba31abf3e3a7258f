"""Builds a message's content blocks from a reply's parts, and names each step as an event."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from uuid import uuid4

from pydantic_core import from_json

from hookspecs import Part

Event = dict[str, Any]

TYPES = {"reasoning": "thinking", "content": "text", "arguments": "tool_use"}
SIGNATURE = "unsigned"
"""Some clients send a thinking block back only if it has a signature."""


class Blocks:
    """An event holds live objects, so it must be encoded before the next one is made."""

    def __init__(self) -> None:
        self.content: list[dict[str, Any]] = []
        self._open: str | None = None  # The type of the last block, until it has stopped.
        self._pieces: list[str] = []

    def add(self, part: Part) -> Iterator[Event]:
        if part.kind == "call":
            yield from self._start("tool_use", id=f"toolu_{uuid4().hex}", name=part.text, input={})
            return
        if (kind := TYPES[part.kind]) != self._open:
            yield from self._start(
                kind, **{kind: ""}, **{"signature": ""} if kind == "thinking" else {}
            )
        self._pieces.append(part.text)
        if kind == "tool_use":
            yield self._delta("input_json", partial_json=part.text)
        else:
            yield self._delta(kind, **{kind: part.text})

    def stop(self) -> Iterator[Event]:
        if not self._open:
            return
        block, text = self.content[-1], "".join(self._pieces)
        if self._open == "tool_use":
            with suppress(ValueError):  # They may have been cut short, even before their brace.
                block["input"] = from_json(text, allow_partial=True)
        else:
            block[self._open] = text
        if self._open == "thinking":
            block["signature"] = SIGNATURE
            yield self._delta("signature", signature=SIGNATURE)
        self._open = None
        yield self._event("stop")

    def _start(self, kind: str, **fields: object) -> Iterator[Event]:
        yield from self.stop()
        self._open, self._pieces = kind, []
        self.content.append({"type": kind, **fields})
        yield self._event("start", content_block=self.content[-1])

    def _delta(self, kind: str, **fields: str) -> Event:
        return self._event("delta", delta={"type": f"{kind}_delta", **fields})

    def _event(self, step: str, **fields: object) -> Event:
        return {"type": f"content_block_{step}", "index": len(self.content) - 1, **fields}
