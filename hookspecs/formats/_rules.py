"""Builds a grammar in llguidance's Lark."""

import re
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from typing import NamedTuple

from hookspecs.formats._markers import MARKER
from hookspecs.lark import literal

ANY, EMPTY = "/(?s:.*)/", '""'


class Lexeme(NamedTuple):
    """An expression that a terminal may hold."""

    expression: str


class Rules:
    """llguidance's lexer is greedy and never backs up, so it matters where each lexeme ends."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self.added_tokens = added_tokens
        self.comment = ""
        """Whose rules are being added, for the host's error messages."""
        self._names: dict[object, str] = {}
        self._lines: list[str] = []

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def add(self, expression: str, prefix: str = "r", options: str = "") -> str:
        """The name of a rule for it, or with a capital `prefix`, of a terminal."""
        return self.define((prefix, options, expression), lambda: expression, prefix, options)

    def define(
        self, key: object, make: Callable[[], str], prefix: str = "r", options: str = ""
    ) -> str:
        """One rule for each key. `make` may ask for the same key, so that the rule recurs."""
        if key not in self._names:
            self._names[key] = f"{prefix}{len(self._names)}"
            line = f"{self._names[key]}{options}: {make()}"
            self._lines += [f"// {self.comment}", line] if self.comment else [line]
        return self._names[key]

    def terminal(self, expression: str) -> str:
        return self.add(expression, "T")

    def spell(self, *items: str | Lexeme) -> str:
        """Markers become their tokens, and all between two tokens becomes one lexeme."""
        parts = [part for item in items for part in self._split(item) if part != ""]
        words = []
        for is_token, group in groupby(parts, key=lambda part: isinstance(part, int)):
            run = [_expression(part) for part in group]
            words += run if is_token else [self.terminal(" ".join(run))]
        return " ".join(words) or EMPTY

    def has_token(self, text: str) -> bool:
        return any(isinstance(part, int) for part in self._split(text))

    def text_until(self, marker: str) -> str:
        """Any text, and the marker. A model may spell it out even if it has a token for it."""
        spelt = self.add(f"{ANY} {regex(marker)}", options="[lazy]")
        return f"({spelt} | {ANY} {self.spell(marker)})" if self.has_token(marker) else spelt

    def _split(self, item: str | Lexeme) -> list[str | int | Lexeme]:
        if isinstance(item, Lexeme):
            return [item]
        parts: list[str | int | Lexeme] = []
        start = 0
        for marker in MARKER.finditer(item):
            if marker[0] in self.added_tokens:
                parts += item[start : marker.start()], self.added_tokens[marker[0]]
                start = marker.end()
        return [*parts, item[start:]]


def _expression(part: str | int | Lexeme) -> str:
    if isinstance(part, Lexeme):
        return part.expression
    return f"<[{part}]>" if isinstance(part, int) else literal(part)


def escape(text: str) -> str:
    """For a regex. The host would take a marker that is written plainly for fixed text."""
    return re.sub(r"[^0-9A-Za-z]", lambda found: f"\\x{{{ord(found[0]):x}}}", text)


def regex(text: str) -> str:
    return f"/{escape(text)}/"


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(expressions))})"


def without(expression: str, *banned: str) -> str:
    """A terminal's expression, less the texts that hold one of these regexes."""
    return f"({expression} & ~/(?s:.*)({'|'.join(banned)})(?s:.*)/)"
