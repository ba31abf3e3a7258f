"""Arguments as a JSON object."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from hookspecs.formats._rules import Rules
from hookspecs.formats._schemas import Schema
from hookspecs.formats._stream import Send, Stream, Waiting
from hookspecs.formats._syntax import Follows, Syntax, to_json
from hookspecs.lark import json_rule


@dataclass(frozen=True)
class Json(Syntax):
    """`{"city": "Oslo", "days": 2}`."""

    _opening = "{"
    _example = "<a JSON object>"

    def _write(self, arguments: Mapping[str, Any]) -> str:
        return to_json(arguments)

    def _read(self, body: str, schema: Schema, closed: bool) -> dict[str, Any]:
        return msgspec.json.decode(body, type=dict[str, Any])

    def _rule(self, rules: Rules, schema: Schema, follows: Follows) -> str:
        return rules.add(json_rule(schema.node))

    def _stream(
        self, stream: Stream, schema: Schema, follows: Follows, send: Send
    ) -> Waiting[bool]:
        depth, in_string, escaped = 0, False, False
        while (yield from stream.wait(1)):
            for length, letter in enumerate(stream.text, start=1):
                if in_string:
                    in_string, escaped = escaped or letter != '"', not escaped and letter == "\\"
                    continue
                in_string = letter == '"'
                depth += (letter == "{") - (letter == "}")
                if not depth:
                    send(stream.take(length))
                    return True
            send(stream.take())
        return False
