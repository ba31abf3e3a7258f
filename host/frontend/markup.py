"""How a reply's text is read: as plain content, or by a plugin's chat format."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Literal

from hookspecs import ChatFormat, Part, ReplyFormat, ReplyParser, ReplySpec, ToolCall
from host.plugins.errors import blame, blame_request, require_methods


class PlainParser:
    reading: Literal["content"] = "content"

    def push(self, text: str, last: bool = False) -> list[Part]:
        return [Part("content", text)] if text else []


@dataclass(frozen=True)
class Markup:
    parser: Callable[[], ReplyParser] = PlainParser
    token_ids: Set[int] = frozenset()
    """The markers' tokens, which must not be skipped."""
    begins_text: bool = False
    """Whether it is a new message, and not the continuation of a text."""


PLAIN = Markup()


class BlamedFormat:
    """A `ChatFormat` whose errors, and whose parsers' errors, name its plugin."""

    def __init__(self, name: str, format: ChatFormat) -> None:
        require_methods(name, format, ChatFormat)
        with blame(name, "its chat format"):
            self.native, self.efforts, self.example = format.native, format.efforts, format.example
        self._name, self._format = name, format

    def write(self, calls: Sequence[ToolCall]) -> str:
        with blame_request(self._name, "its chat format"):
            return self._format.write(calls)

    def reply(self, spec: ReplySpec) -> ReplyFormat:
        with blame_request(self._name, "its chat format"):
            reply = self._format.reply(spec)
            return ReplyFormat(
                parser=lambda: BlamedParser(self._name, reply.parser),
                marker_token_ids=frozenset(reply.marker_token_ids),
                grammar=reply.grammar,
            )


class BlamedParser:
    def __init__(self, name: str, make: Callable[[], ReplyParser]) -> None:
        self._name = name
        with blame_request(name, "its reply parser"):
            self._parser = make()
            self.reading = self._parser.reading

    def push(self, text: str, last: bool = False) -> list[Part]:
        with blame_request(self._name, "its reply parser"):
            parts = [part for part in self._parser.push(text, last) if part.text]
            self.reading = self._parser.reading
        return parts
