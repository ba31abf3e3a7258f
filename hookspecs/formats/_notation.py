"""Reads values in notations like Python's and JSON's, whose strings may lack escapes."""

import json
import re
from collections.abc import Callable
from typing import Any

PYTHON_WORDS = {"true": True, "false": False, "null": None}
PYTHON_WORDS |= {"True": True, "False": False, "None": None}
LETTER = r"""[^\x00-\x20:=,{}\[\]()<>'"]"""
WORD, PHRASE = f"{LETTER}+", f"{LETTER}+( +{LETTER}+)*"
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\"""", re.DOTALL)
ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
ESCAPES = dict(zip("\\'\"/bfnrt", "\\'\"/\b\f\n\r\t", strict=True))
SPACE, BARE = re.compile(r"[ \t\r\n]*"), re.compile(PHRASE)
NESTED_END = re.compile(r"[}\]\s]*(,|\Z)", re.ASCII)


class Cursor:
    """Its methods raise `ValueError` where the text is malformed."""

    def __init__(self, text: str, quote: str = "") -> None:
        """`quote` encloses nested strings without escapes."""
        self.text = text
        self.at = 0
        self._quote = quote

    def takes(self, text: str) -> bool:
        """After white space."""
        self.match(SPACE)
        found = self.text.startswith(text, self.at)
        self.at += found * len(text)
        return found

    def expect(self, text: str) -> None:
        if not self.takes(text):
            raise ValueError(f"expected {text}")

    def at_end(self) -> bool:
        self.match(SPACE)
        return self.at == len(self.text)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (found := pattern.match(self.text, self.at)):
            raise ValueError(f"expected {pattern.pattern}")
        self.at = found.end()
        return found

    def raw(self, quote: str, ends: Callable[[int], object]) -> str:
        """The rest of a string. It goes on past any quote after which it cannot end."""
        start, end = self.at, self.text.index(quote, self.at)
        while not ends(end + len(quote)):
            end = self.text.index(quote, end + 1)
        self.at = end + len(quote)
        return self.text[start:end]

    def key(self) -> str:
        self.match(SPACE)
        if self._quote and self.takes(self._quote):
            return self.raw(self._quote, lambda _: True)
        return self._quoted() if self.text.startswith(("'", '"'), self.at) else self.match(BARE)[0]

    def value(self) -> Any:
        if self.takes("["):
            return self._items("]", self.value)
        if self.takes("{"):
            return dict(self._items("}", self._member))
        if self._quote and self.takes(self._quote):
            return self.raw(self._quote, lambda at: NESTED_END.match(self.text, at))
        if self.text.startswith(("'", '"'), self.at):
            return self._quoted()
        word = self.match(BARE)[0]
        if NUMBER.fullmatch(word):
            return json.loads(word)
        if word not in PYTHON_WORDS:
            raise ValueError("expected a value")
        return PYTHON_WORDS[word]

    def _items(self, close: str, item: Callable[[], Any]) -> list[Any]:
        items = []
        while not self.takes(close):
            items.append(item())
            if not self.takes(","):
                self.expect(close)
                break
        return items

    def _member(self) -> tuple[str, Any]:
        key = self.key()
        self.expect(":")
        return key, self.value()

    def _quoted(self) -> str:
        text = ESCAPE.sub(_unescaped, self.match(QUOTED)[0][1:-1])
        return text.encode("utf-16", "surrogatepass").decode("utf-16")  # It joins JSON's pairs.


def _unescaped(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(min(int(code[1:], 16), 0x110000)) if code[1:] else ESCAPES.get(code, escape[0])


def read_python(text: str) -> Any:
    cursor = Cursor(text)
    value = cursor.value()
    if not cursor.at_end():
        raise ValueError("text follows the value")
    return value
