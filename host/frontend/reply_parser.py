"""Splits a reply's text into reasoning, content and tool calls, as it streams."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from hookspecs import Part
from host.frontend.default_format import CALL_END, CALL_HEAD, CALL_START, ObjectEnd, read_calls
from host.frontend.stops import possible_start


class Thought(NamedTuple):
    """The markers around a model's reasoning."""

    start: str
    """Empty if the prompt has already opened the reasoning."""
    end: str
    gap: str
    """Between the end and the answer."""


@dataclass(frozen=True)
class Markup:
    """What a reply may hold apart from content."""

    thought: Thought | None = None
    functions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Each one's parameters, by its name."""
    enforced: bool = False
    """Whether a grammar constrains the calls. Only then are partial calls streamed."""
    forced: bool = False
    """Whether it has no content."""
    either: bool = False
    """Whether it is either all calls or all content. Markers in content are then plain text."""
    token_ids: frozenset[int] = frozenset()
    """The markers' tokens, which must not be skipped."""
    begins_text: bool = False
    """Whether it is a new message, and not the continuation of a text."""


PLAIN = Markup()
END = re.compile(CALL_END)

State = Callable[[], "State | None"]


class ReplyParser:
    """A state machine. Each state consumes text, and returns the next state or None to wait."""

    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._text = ""
        self._last = False
        self._parts: list[Part] = []
        self._searched = 0  # How much of a call's text has been searched for its end.
        self._object = ObjectEnd()
        self._state: State = self._before_thought if markup.thought else self._answer

    @property
    def reasoning(self) -> bool:
        return self._state in (self._thought_begins, self._thought)

    @property
    def in_content(self) -> bool:
        """Whether the next text is content, unless it is a marker."""
        starts = self._before_thought, self._gap, self._answer, self._between_calls
        return self._state in (self._plain, self._content, *starts)

    def push(self, text: str, last: bool = False) -> list[Part]:
        self._text, self._last, self._parts = self._text + text, last, []
        while state := self._state():
            self._state = state
        return [part for part in self._parts if part.text]

    def _before_thought(self) -> State | None:
        assert self._markup.thought
        begins = self._begins_with(self._markup.thought.start)
        return None if begins is None else self._thought_begins if begins else self._answer

    def _thought_begins(self) -> State | None:
        self._text = self._text.lstrip()
        return self._thought if self._text else None

    def _thought(self) -> State | None:
        assert self._markup.thought
        return self._gap if self._send_until(self._markup.thought.end, "reasoning") else None

    def _gap(self) -> State | None:
        assert self._markup.thought
        gap = self._markup.thought.gap
        if len(self._text) < len(gap) and gap.startswith(self._text):
            return None
        self._text = re.sub(rf"\A\n{{0,{len(gap)}}}", "", self._text)
        return self._answer

    def _answer(self) -> State | None:
        if not self._markup.functions:
            return self._plain
        if self._markup.forced:
            return self._between_calls
        if not self._markup.either:
            return self._content
        begins = self._begins_with(CALL_START)
        return None if begins is None else self._call_head if begins else self._plain

    def _plain(self) -> None:
        self._parts.append(Part("content", self._take(len(self._text))))

    def _content(self) -> State | None:
        if not self._send_until(CALL_START, "content"):
            return None
        return self._call_head if self._markup.enforced else self._whole_call

    def _whole_call(self) -> State | None:
        """The end marker may also appear inside an argument, or be missing."""
        ends = [end.span() for end in END.finditer(self._text, self._searched)]
        ends += [(len(self._text),) * 2] if self._last else []
        for start, end in ends:
            self._searched = end
            if calls := read_calls(self._text[:start], self._markup.functions):
                for name, arguments in calls:
                    self._parts += Part("call", name), Part("arguments", arguments)
                self._text, self._searched = self._text[end:], 0
                return self._between_calls
        if not self._last:
            return None
        # What only looked like a call is content, so that nothing is lost.
        self._parts.append(Part("content", CALL_START))
        self._searched = 0
        return self._content

    def _call_head(self) -> State | None:
        if not (head := CALL_HEAD.match(self._text)):
            return None
        self._take(head.end())
        self._parts.append(Part("call", head[1]))
        return self._arguments

    def _arguments(self) -> State | None:
        end = self._object.find(self._text)
        self._parts.append(Part("arguments", self._take(len(self._text) if end is None else end)))
        return None if end is None else self._call_tail

    def _call_tail(self) -> State | None:
        _, found, rest = self._text.partition(CALL_END)
        if not found:
            return None
        self._text = rest
        return self._between_calls

    def _between_calls(self) -> State | None:
        """White space alone is no content, and nor is a marker that was cut short."""
        text = self._text.lstrip()
        cut = self._markup.either and text != CALL_START and CALL_START.startswith(text)
        return self._content if text and not cut else None

    def _begins_with(self, marker: str) -> bool | None:
        """None if it is too early to say. A marker that is there is taken."""
        text = self._text.lstrip()
        if text.startswith(marker):
            self._text = text.removeprefix(marker)
            return True
        return None if marker.startswith(text) and not self._last else False

    def _send_until(self, marker: str, kind: Literal["reasoning", "content"]) -> bool:
        """Whether the marker has come. The white space before it goes with it."""
        before, found, rest = self._text.partition(marker)
        if found:
            self._parts.append(Part(kind, before.rstrip()))
            self._text = rest
        else:
            safe = before if self._last else before[: possible_start(before, [marker])].rstrip()
            self._parts.append(Part(kind, self._take(len(safe))))
        return bool(found)

    def _take(self, length: int) -> str:
        taken, self._text = self._text[:length], self._text[length:]
        return taken
