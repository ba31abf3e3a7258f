"""Arguments as a list of keys and literals, as in a programming language."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hookspecs.formats._literal_rules import LiteralRules
from hookspecs.formats._notation import WORD, Cursor
from hookspecs.formats._rules import Rules
from hookspecs.formats._schemas import Schema
from hookspecs.formats._stream import Send, Stream, Waiting
from hookspecs.formats._syntax import Follows, Syntax, to_json


@dataclass(frozen=True)
class Literals(Syntax):
    """By default as in Python: `city='Oslo', days=[1, 2]`. It reads JSON's values too."""

    assign: str = "="
    separator: str = ", "
    quote: str = ""
    """Encloses an argument's string, which then has no escapes."""
    nested: bool = False
    """Whether lists and objects have the same quote, `assign` and `separator`, and bare keys."""
    sort_keys: bool = False
    """Whether the model has seen keys in alphabetical order, and not in the schema's."""

    _opening = ""

    def __post_init__(self) -> None:
        if self.separator.strip() != "," or (self.nested and self.assign.strip() != ":"):
            raise ValueError("the separator must be a comma, and a nested assign a colon")

    def _order(self, keys: list[str]) -> list[str]:
        return sorted(keys, key=str.lower) if self.sort_keys else keys

    def _write(self, arguments: Mapping[str, Any]) -> str:
        keys = self._order(list(arguments))
        return self.separator.join(
            key + self.assign + self._literal(arguments[key]) for key in keys
        )

    def _literal(self, value: object) -> str:
        if isinstance(value, str) and self.quote:
            return self.quote + value + self.quote
        if not self.nested:
            return repr(value)
        if isinstance(value, list):
            return f"[{self.separator.join(map(self._literal, value))}]"
        return f"{{{self._write(value)}}}" if isinstance(value, dict) else to_json(value)

    def _read(self, body: str, schema: Schema, closed: bool) -> dict[str, Any]:
        return self._parse(body, schema, exact=False)

    def _parse(self, body: str, schema: Schema, exact: bool) -> dict[str, Any]:
        cursor, arguments = Cursor(body, self.quote * self.nested), dict[str, Any]()
        separator, assign = (
            re.escape(text) if exact else rf"\s*{re.escape(text.strip())}\s*"
            for text in (self.separator, self.assign)
        )
        follower = re.compile(rf"{separator}({WORD}){assign}|" + (r"\Z" if exact else r"[\s,]*\Z"))

        def ends(at: int) -> bool:
            return bool(
                (found := follower.match(body, at)) and (exact or found[1] not in arguments)
            )

        while not cursor.at_end():
            arguments[key := cursor.key()] = None
            cursor.expect(self.assign.strip())
            is_raw = self.quote and cursor.takes(self.quote)
            arguments[key] = cursor.raw(self.quote, ends) if is_raw else cursor.value()
            if not cursor.at_end():
                cursor.expect(",")
        return arguments

    def _stream(
        self, stream: Stream, schema: Schema, follows: Follows, send: Send
    ) -> Waiting[bool]:
        yield from stream.wait_for_end()
        tails = f"(?={re.escape(follows.next_call)}|{re.escape(follows.last)}\\s*\\Z)"
        for tail in re.finditer(tails, stream.text):
            with suppress(ValueError, RecursionError):
                send(to_json(self._parse(stream.text[: tail.start()], schema, exact=True)))
                stream.take(tail.start())
                return True
        return False

    def _rule(self, rules: Rules, schema: Schema, follows: Follows) -> str:
        return LiteralRules(self, rules, follows).arguments(schema)
