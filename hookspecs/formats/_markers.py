"""Finds a format's fixed text in a reply."""

import re
from bisect import bisect_right
from collections.abc import Iterable

MARKER = re.compile(r"<[^<>\s$]+>|\[/?[A-Z_]+\]")
PIECE = re.compile(rf"{MARKER.pattern}|\$(?:name|id)|\w+|\S")
ID, SAMPLE_ID = "$id", "call00001"
PLACEHOLDERS = {"$name": r"(?P<name>[\w.:/-]{1,128}?)(?![\w./-])", ID: r"[\w-]*"}
NEVER = "\ud800"
"""No decoded text holds it, so a marker that ends with it is only ever held back."""


def pieces(text: str) -> list[str]:
    return PIECE.findall(text)


def loose(text: str) -> str:
    """A regex for a text with placeholders, whatever its white space."""
    return r"\s*".join(PLACEHOLDERS.get(piece) or re.escape(piece) for piece in pieces(text))


def opener(head: str) -> str:
    return head.partition("$name")[0]


def trigger(head: str) -> str:
    """The text that commits a model to a call: the head's first marker, or else all its opener."""
    marker = MARKER.match(head)
    return marker[0] if marker else opener(head)


class Markers:
    """Texts to look for in a stream."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._sorted = sorted({text for text in texts if text})
        self._longest = max(map(len, self._sorted), default=0)
        self.pattern = re.compile("|".join(map(re.escape, reversed(self._sorted))) or NEVER * 3)

    def may_become(self, text: str) -> bool:
        """Whether a longer marker begins with it."""
        index = bisect_right(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)

    def undecided(self, text: str) -> int:
        """Where the longest end of `text` that could grow into a marker begins."""
        starts = range(max(len(text) - self._longest + 1, 0), len(text))
        return next((start for start in starts if self.may_become(text[start:])), len(text))
