"""Anthropic's messages and their blocks, and the chat messages that they amount to."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any

from msgspec import Struct

from hookspecs.validation import log_hint

Turn = dict[str, Any]
Describe = Callable[[str], str]
"""The text for a reference to the tool of this name."""

BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
"""A line of a system block that is not meant for the model, and whose changes spoil the cache."""


class Cacheable(Struct, frozen=True, kw_only=True):
    cache_control: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.cache_control:
            log_hint("cache_control")


class Text(Cacheable, frozen=True, tag="text"):
    text: str


class PlainSource(Struct, frozen=True, tag="text"):
    data: str


class BlockSource(Struct, frozen=True, tag="content"):
    content: str | list[Text]


class Document(Cacheable, frozen=True, tag="document"):
    source: PlainSource | BlockSource
    title: str | None = None
    context: str | None = None

    @property
    def text(self) -> str:
        source = self.source
        body = source.data if isinstance(source, PlainSource) else _joined(source.content)
        return "\n".join(filter(None, [self.title, self.context, body]))


class SearchResult(Cacheable, frozen=True, tag="search_result"):
    source: str
    title: str
    content: list[Text]

    @property
    def text(self) -> str:
        return "\n".join([self.title, self.source, _joined(self.content)])


class Base64Source(Struct, frozen=True, tag="base64"):
    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class UrlSource(Struct, frozen=True, tag="url"):
    url: str


class Image(Cacheable, frozen=True, tag="image"):
    source: Base64Source | UrlSource


class ToolReference(Cacheable, frozen=True, tag="tool_reference"):
    tool_name: str


Readable = Text | Document | SearchResult


class ToolResult(Cacheable, frozen=True, tag="tool_result"):
    tool_use_id: str
    content: str | list[Readable | Image | ToolReference] | None = None
    is_error: bool | None = None

    def turn(self, describe: Describe, place: str) -> Turn:
        """Chat templates have no mark for a failure, so it is put in words."""
        blocks = [Text(self.content)] if isinstance(self.content, str) else self.content or []
        texts = [
            Text(describe(one.tool_name)) if isinstance(one, ToolReference) else one
            for one in blocks
        ]
        content = _content(dict(enumerate(texts)), place, "Error: " * bool(self.is_error))
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


class ToolUse(Cacheable, frozen=True, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]

    def call(self) -> dict[str, Any]:
        return {"id": self.id, "function": {"name": self.name, "arguments": self.input}}


class Thinking(Struct, frozen=True, tag="thinking"):
    thinking: str


class RedactedThinking(Struct, frozen=True, tag="redacted_thinking"):
    """Only the model that wrote it can read it."""

    def __post_init__(self) -> None:
        log_hint("redacted_thinking")


class UserMessage(Struct, frozen=True, tag_field="role", tag="user"):
    content: str | list[Readable | Image | ToolResult]


class AssistantMessage(Struct, frozen=True, tag_field="role", tag="assistant"):
    content: str | list[Text | Thinking | RedactedThinking | ToolUse]


class SystemMessage(Struct, frozen=True, tag_field="role", tag="system"):
    content: str | list[Text]


Message = UserMessage | AssistantMessage | SystemMessage


def to_turns(
    system: SystemMessage, messages: Iterable[Message], describe: Describe
) -> Iterator[Turn]:
    """An assistant's messages in a row are one reply, which some clients store block by block."""
    yield from _system(_blocks(system))
    for role, group in groupby(enumerate(messages), lambda pair: type(pair[1])):
        if role is AssistantMessage:
            yield _reply([block for _, message in group for block in _blocks(message)])
            continue
        for number, message in group:
            blocks, place = _blocks(message), f"messages[{number}]"
            yield from _system(blocks) if role is SystemMessage else _user(blocks, describe, place)


def _blocks(message: Message) -> list[Any]:
    return [Text(message.content)] if isinstance(message.content, str) else message.content


def _system(blocks: list[Text]) -> Iterator[Turn]:
    if text := "\n".join(filter(None, (BILLING.sub("", block.text) for block in blocks))):
        yield {"role": "system", "content": text}


def _user(
    blocks: list[Readable | Image | ToolResult], describe: Describe, place: str
) -> Iterator[Turn]:
    results = {at: one for at, one in enumerate(blocks) if isinstance(one, ToolResult)}
    others = {at: one for at, one in enumerate(blocks) if not isinstance(one, ToolResult)}
    yield from (one.turn(describe, f"{place}.content[{at}]") for at, one in results.items())
    if others or not results:
        yield {"role": "user", "content": _content(others, place)}


def _content(blocks: dict[int, Readable | Image], place: str, lead: str = "") -> object:
    """`blocks` are by their index in the content at `place`."""
    texts = [block for block in blocks.values() if not isinstance(block, Image)]
    if len(texts) == len(blocks):
        return lead + _joined(texts)
    return [{"type": "text", "text": lead}] * bool(lead) + [
        {"type": "image_url", "image_url": block.source.url, "place": f"{place}.content[{at}]"}
        if isinstance(block, Image)
        else {"type": "text", "text": block.text}
        for at, block in blocks.items()
    ]


def _reply(blocks: list[object]) -> Turn:
    text = _joined([block for block in blocks if isinstance(block, Text)])
    reasoning = "\n".join(block.thinking for block in blocks if isinstance(block, Thinking))
    calls = [block.call() for block in blocks if isinstance(block, ToolUse)]
    others = {"reasoning": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": text} | {k: one for k, one in others.items() if one}


def _joined(content: str | Iterable[Readable]) -> str:
    return content if isinstance(content, str) else "\n".join(block.text for block in content)
