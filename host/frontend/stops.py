"""Finds stop strings in a stream of text.

A stop string may hold a special token that the text leaves out. Such a token enters the stream as
a mark, made of two surrogates, which no decoded text can hold. Marks are removed from the output.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

MARK = re.compile("[\ud800-\udfff]")


class Patterns(NamedTuple):
    stops: Mapping[str, str]
    """Each stop string, by what the stream may hold for it."""
    marks: Mapping[int, str]
    """By token."""


def find_patterns(specials: Mapping[str, int], stops: Sequence[str]) -> Patterns:
    joined = "\0".join(stops)
    named = sorted((text for text in specials if text in joined), key=len, reverse=True)
    marks = {text: chr(0xD800 + n // 1024) + chr(0xDC00 + n % 1024) for n, text in enumerate(named)}
    patterns = {stop: stop for stop in stops}
    if named:
        token = re.compile("|".join(map(re.escape, named)))
        patterns |= {token.sub(lambda found: marks[found[0]], stop): stop for stop in stops}
    return Patterns(patterns, {specials[text]: mark for text, mark in marks.items()})


class StopStrings:
    """Holds back text that may be the start of a stop string."""

    def __init__(self, patterns: Patterns) -> None:
        self.found: str | None = None
        self.marks = patterns.marks
        self._stops = patterns.stops
        self._held = ""

    def push(self, new: str, may_stop: bool = True) -> str:
        """The text that can be sent now."""
        if not self._stops:
            return new
        text, seen = self._held + new, len(self._held)
        if may_stop:
            found = [(text.find(stop, max(seen - len(stop) + 1, 0)), stop) for stop in self._stops]
            if hits := [hit for hit in found if hit[0] >= 0]:
                start, stop = min(hits)
                self.found, self._held = self._stops[stop], ""
                return MARK.sub("", text[:start])
        safe = _possible_start(text, [*self._stops])
        self._held = text[safe:]
        return MARK.sub("", text[:safe])

    def release(self) -> str:
        held, self._held = self._held, ""
        return MARK.sub("", held)


def _possible_start(text: str, markers: Sequence[str]) -> int:
    """Where the longest end of `text` that could grow into a marker begins."""
    for start in range(max(len(text) - max(map(len, markers)) + 1, 0), len(text)):
        end = text[start:]
        if any(marker.startswith(end) for marker in markers):
            return start
    return len(text)
