"""Arguments as tags around plain text."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hookspecs.formats._markers import NEVER, Markers, loose
from hookspecs.formats._notation import PYTHON_WORDS, read_python
from hookspecs.formats._rules import ANY, Lexeme, Rules, either, escape
from hookspecs.formats._schemas import NOTES, Branch, Schema, Unsupported, fits
from hookspecs.formats._stream import Send, Stream, Waiting
from hookspecs.formats._syntax import Follows, Syntax, to_json
from hookspecs.formats._values import branches, is_free, pairs, raw_string
from hookspecs.lark import json_rule

KEY = r"[^\n<>]+"
BRACKETS = {"array": "[", "object": "{"}


@dataclass(frozen=True)
class Tags(Syntax):
    """A string is written as it is, and any other value as JSON.

    Only the schema tells 7 from "7", so a value gets a type that the schema allows.
    """

    pair: str
    """One argument, such as `<arg name=$key>$value</arg>`."""

    def __post_init__(self) -> None:
        if len(self._parts) != 3 or not all(part.strip() for part in self._parts):
            raise ValueError(f"the pair {self.pair!r} needs text around $key and around $value")

    @cached_property
    def _parts(self) -> list[str]:
        """Before the key, before the value, and after it."""
        return re.split(r"\$key|\$value", self.pair)

    @property
    def _opening(self) -> str:
        return self._parts[0]

    def _write(self, arguments: Mapping[str, Any]) -> str:
        before, middle, close = self._parts
        return "".join(
            before + key + middle + (value if isinstance(value, str) else to_json(value)) + close
            for key, value in arguments.items()
        )

    @cached_property
    def _pair_start(self) -> re.Pattern[str]:
        before, middle, _ = self._parts
        padding = re.escape(middle[len(middle.rstrip()) :])
        return re.compile(rf"{loose(before)}(?P<key>{KEY}?){loose(middle)}(?P<pad>{padding})?")

    def _read(self, body: str, schema: Schema, closed: bool) -> dict[str, Any]:
        starts = list(self._pair_start.finditer(body))
        if body[: starts[0].start() if starts else None].strip():
            raise ValueError("the arguments begin with other text")
        if not starts:
            return {}
        close, counts = self._parts[2], Counter(start["key"] for start in starts)
        texts, current = {}, starts[0]
        for start in starts[1:]:  # Each begins an argument, or is part of a value.
            text, key = body[current.end() : start.start()], start["key"]
            if text.rstrip().endswith(close.strip()):
                begins = key in schema.properties or not current["pad"] or text.endswith(close)
            else:
                alone = key in schema.properties and counts[key] == 1
                begins = alone and text.endswith(current["pad"] or "")
            if begins and key not in texts and key != current["key"]:
                texts[current["key"]], current = self._unwrapped(text), start
        if not (closed or body.rstrip().endswith(close.strip())):
            raise ValueError("the last value has no end")
        texts[current["key"]] = self._unwrapped(body[current.end() :])
        return {key: _typed(text, schema.property(key)) for key, text in texts.items()}

    def _unwrapped(self, text: str) -> str:
        close = self._parts[2]
        if text.rstrip().endswith(close.strip()):
            text = text.rstrip().removesuffix(close.strip())
        return text.removesuffix(close[: len(close) - len(close.lstrip())])

    def _rule(self, rules: Rules, schema: Schema, follows: Follows) -> str:
        before, middle, _ = self._parts

        def pair(_: str, key: str | Lexeme, value: Schema) -> str:
            if isinstance(key, str) and not re.fullmatch(KEY, key):
                raise Unsupported(f"this model's calls cannot name the property {key!r}")
            return f"{rules.spell(before, key, middle)} {self._value_rule(rules, value, follows)}"

        objects = [branch for branch in branches(schema) if branch["type"] == "object"]
        return either(pairs(rules, schema, one, "", f"/{KEY}/", pair) for one in objects)

    def _value_rule(self, rules: Rules, schema: Schema, follows: Follows) -> str:
        before, _, close = self._parts
        if all(branch["type"] != "string" for branch in schema.allowed):
            # llguidance takes the schema whole, and knows more keywords.
            found, as_json = schema.allowed, [schema.node]
        else:
            found = branches(schema)
            if any(map(is_free, found)):  # Other values are such text too.
                found = [one for one in found if one["type"] == "string" or _is_shaped(one)]
            as_json = [one for one in found if one["type"] not in ("string", "boolean", "null")]
        values = [rules.add(json_rule(schema.standalone(one))) for one in as_json]
        options = [f"{value} {rules.spell(close)}" for value in values]
        # A string must not begin as a list or an object does whose shape is constrained.
        taken = "|".join(escape(BRACKETS[one["type"]]) for one in found if _is_shaped(one))
        text = f"({ANY} & ~/({taken})(?s:.*)/)" if taken else ANY
        ends = f"{escape(before)}|{escape(follows.next_call)}"
        firsts = "|".join(escape(one[0]) for one in (before, *follows) if one)
        for branch in found:
            if branch["type"] == "string":
                options.append(raw_string(rules, branch, close, ends, firsts, text))
            words = [word for word, value in PYTHON_WORDS.items() if fits(value, branch)]
            options += [rules.spell(word + close) for word in words]
        return rules.add(either(options))

    def _stream(
        self, stream: Stream, schema: Schema, follows: Follows, send: Send
    ) -> Waiting[bool]:
        before, middle, close = self._parts
        key_end = Markers([middle])
        value_end = Markers(
            close + one for one in (before, follows.next_call, follows.last + NEVER)
        )
        send("{")
        separator = ""
        while (yield from stream.begins(before)):
            stream.take(len(before))
            pieces: list[str] = []
            if not (yield from stream.until(key_end, pieces.append)):
                return False
            stream.take(len(middle))
            key, pieces = "".join(pieces), []
            value = schema.property(key)
            is_text = all(branch["type"] == "string" for branch in value.allowed)
            send(f"{separator}{to_json(key)}: " + '"' * is_text)
            keep: Send = (lambda text: send(to_json(text)[1:-1])) if is_text else pieces.append
            yield from stream.until(value_end, keep)
            if not stream.text.startswith(close):
                return False
            stream.take(len(close))
            send('"' if is_text else to_json(_typed("".join(pieces), value)))
            separator = ", "
        if complete := (yield from stream.wait(len(follows.last))):
            send("}")
        return complete


def _is_shaped(branch: Branch) -> bool:
    return branch["type"] in BRACKETS and bool(branch.keys() - NOTES - {"type"})


def _typed(text: str, schema: Schema) -> Any:
    strings = [branch for branch in schema.allowed if branch["type"] == "string"]
    if strings and (text != text.strip() or any(text in one.get("enum", ()) for one in strings)):
        return text
    with suppress(ValueError, RecursionError):
        if not strings:
            with suppress(ValueError):
                return _writable(json.loads(text))
            return _writable(read_python(text))
        value = _writable(PYTHON_WORDS[text] if text in PYTHON_WORDS else json.loads(text))
        if not isinstance(value, str) and any(fits(value, one) for one in schema.allowed):
            return value
    return text


def _writable(value: object) -> object:
    to_json(value)
    return value
