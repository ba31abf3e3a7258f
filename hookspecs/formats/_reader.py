"""Reads calls that no grammar has constrained, with the slips that models make."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from hookspecs.formats._markers import MARKER, Markers, loose, pieces, trigger
from hookspecs.formats._schemas import Schema
from hookspecs.formats._syntax import to_json
from hookspecs.formats.description import CallFormat
from hookspecs.formats.json_arguments import Json

MAX_TAILS = 128
"""How many places a call's end is tried at. It bounds the time that a degenerate reply takes."""
DECODER = json.JSONDecoder(strict=False)
SPACE = re.compile(r"\s*")
MALFORMED = ValueError, TypeError, RecursionError, msgspec.ValidationError


class Reading(NamedTuple):
    calls: list[tuple[str, str]]
    """Each one's name, and its arguments as JSON."""
    end: int


class JsonCall(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    arguments: dict[str, Any] | str | None = None
    parameters: dict[str, Any] | None = None
    """What some models call the arguments."""
    id: Any = None
    type: Any = None


class CallReader:
    def __init__(self, format: CallFormat, schemas: Mapping[str, Schema]) -> None:
        self._forms = forms = [f for one in (format, *format.slips) for f in _forms(one, schemas)]
        self.starts = {start for form in forms for start in form.starts()}
        """Texts with which a call may begin."""
        self.closers = Markers(form.closer for form in forms)
        """Markers after which a call may be certain."""

    def read(self, text: str, ended: bool) -> Reading | None:
        """The calls that begin the text. Before its end, only those that nothing can change."""
        for form in self._forms:
            if (ended or form.closer) and (reading := form.read(text, ended)):
                return reading
        return None


def _forms(format: CallFormat, schemas: Mapping[str, Schema]) -> Iterator["Form"]:
    for head in format.heads:
        yield Form(format, head, schemas)
    bare = _bare(format.heads[0])
    is_known = "$json" in format.call or bare in format.heads
    if not is_known and (bare.strip() != "$name" or format.arguments._opening):
        yield Form(format, bare, schemas)


def _bare(head: str) -> str:
    """Without its opening tag."""
    marker = MARKER.match(head)
    return head[marker.end() :].lstrip() if marker else head


class Form:
    """A format with one of its heads."""

    def __init__(self, format: CallFormat, head: str, schemas: Mapping[str, Schema]) -> None:
        self._format, self._head, self._schemas = format, head, schemas
        self._is_json = isinstance(format.arguments, Json)
        self._in_section = bool(format.start or format.end)
        closers = MARKER.findall(format.tail)
        self.closer = closers[-1] if closers and self._is_json and not self._in_section else ""

    def starts(self) -> Iterator[str]:
        if MARKER.match(self._head) or "$json" in self._format.call:
            yield trigger(self._head).strip()
            return
        # Without a marker, only a tool's name sets a call apart from prose.
        head = (self._head + self._format.arguments._opening).partition("$id")[0].strip()
        for name in self._schemas:
            text = head.replace("$name", name)
            yield from (text, "".join(text.split()))

    def read(self, text: str, ended: bool) -> Reading | None:
        calls, end, head = [], 0, self._first.match(text, _after_space(text, 0))
        while head and (reading := self._call(text, head, ended)):
            calls += reading.calls
            end = reading.end
            head = self._next.match(text, _after_space(text, end)) if self._in_section else None
        return Reading(calls, end) if calls else None

    @cached_property
    def _first(self) -> re.Pattern[str]:
        return re.compile(loose(self._head))

    @cached_property
    def _next(self) -> re.Pattern[str]:
        return re.compile(loose(self._format.head))

    @cached_property
    def _later(self) -> re.Pattern[str]:
        """The head of a call that comes after other text."""
        head, opening = _bare(self._format.head), self._format.arguments._opening
        ahead = rf"(?=\s*{loose(opening)})" if head.strip() == "$name" else ""
        return re.compile(loose(head) + ahead)

    @cached_property
    def _tail(self) -> re.Pattern[str]:
        """Markers may be missing where the reply ends or another call begins."""
        format = self._format
        heads = {format.head} if self._in_section else {*format.heads, self._head}
        another = "|".join(loose(head).replace("?P<name>", "") for head in sorted(heads))
        separator = f"(?:{loose(format.separator)}\\s*)?"
        cut = f"{_optional_markers(format.tail)}(?:{_optional_markers(format.end)}\\Z"
        cut += f"|{separator}(?={another}))"
        whole = format.tail + format.end
        if MARKER.search(whole):
            return re.compile(f"(?P<whole>{loose(whole)})|{cut}")
        # With no marker at all, a call that prose follows is more likely an example.
        is_marked = self._is_json and MARKER.match(self._head)
        return re.compile(f"{cut}|{loose(whole)}" if is_marked else cut)

    def _call(self, text: str, head: re.Match[str], ended: bool) -> Reading | None:
        name = head.groupdict().get("name")
        if name is not None and name not in self._schemas:
            return None
        with suppress(*MALFORMED):
            if self._is_json:
                return self._json_call(text, name, head.end(), ended)
            return self._raw_call(text, head)
        return None

    def _json_call(self, text: str, name: str | None, start: int, ended: bool) -> Reading | None:
        value, stop = DECODER.raw_decode(text, _after_space(text, start))
        tail = self._tail.match(text, _after_space(text, stop))
        if not (tail and (ended or tail.groupdict().get("whole"))):
            return None
        objects = [{"name": name, "arguments": value}] if name else value
        found = msgspec.convert(objects, JsonCall | list[JsonCall])
        calls = found if isinstance(found, list) else [found]
        if not all(call.name in self._schemas for call in calls):
            return None
        read = [(call.name, to_json(_arguments(call))) for call in calls]
        return Reading(read, tail.end() if tail[0] else stop) if read else None

    def _raw_call(self, text: str, head: re.Match[str]) -> Reading | None:
        """A value may hold the tail, so the call ends at the last one before the next call.

        If a value holds a whole call, the tails that close such calls count for less.
        """
        best: Reading | None = None
        is_open = False  # Whether a call within `best` lacks its tail.
        for tail in islice(self._tail.finditer(text, head.end()), MAX_TAILS):
            is_whole = bool(tail.groupdict().get("whole"))
            opens = self._opens_call(text[head.end() : tail.start()])
            later = self._later.search(text, best.end, tail.start()) if best else None
            if later and self._arguments(text, later, tail, is_whole):
                if not is_open:
                    break
                if opens:
                    continue
            if arguments := self._arguments(text, head, tail, closed=is_whole and not best):
                best, is_open = Reading([(head["name"], arguments)], tail.end()), opens
        return best

    def _opens_call(self, body: str) -> bool:
        format = self._format
        markers = MARKER.findall(format.heads[0] + format.tail + format.end)
        return bool(markers) and body.count(markers[0]) > body.count(markers[-1])

    def _arguments(
        self, text: str, head: re.Match[str], tail: re.Match[str], closed: bool
    ) -> str | None:
        schema = self._schemas.get(head["name"]) or Schema({})
        with suppress(*MALFORMED):
            body = text[head.end() : tail.start()]
            arguments = self._format.arguments._read(body, schema, closed)
            # Without any of its tail, the call may have been cut short.
            has_all = ({*one.get("required", ())} <= {*arguments} for one in schema.allowed)
            if tail[0] or (arguments and any(has_all)):
                return to_json(arguments)
        return None


def _optional_markers(text: str) -> str:
    return "".join(
        rf"(?:{loose(piece)}\s*){'?' if MARKER.fullmatch(piece) else ''}" for piece in pieces(text)
    )


def _after_space(text: str, at: int) -> int:
    space = SPACE.match(text, at)
    return space.end() if space else at


def _arguments(call: JsonCall) -> dict[str, Any]:
    if isinstance(call.arguments, str):
        return msgspec.convert(DECODER.decode(call.arguments), dict[str, Any])
    return call.arguments or call.parameters or {}
