"""A tool call as models write it: JSON between two markers, or Qwen3.5's tags."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

CALL_START, CALL_END = "<tool_call>", "</tool_call>"
CALL_HEAD = re.compile(r'\s*\{\s*"name":\s*"([^"]+)",\s*"arguments":\s*(?=\{)')
"""Up to the arguments, as `call_head` writes it."""

TAGGED_CALL = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
TAGGED_ARGUMENT = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Call(msgspec.Struct):
    name: str
    arguments: dict[str, Any] | str | None = None
    parameters: dict[str, Any] | None = None
    """What some models call the arguments."""


def call_head(name: str) -> str:
    return f'\n{{"name": "{name}", "arguments": '


def to_json(value: object) -> str:
    """With a space after each separator, as models have seen it."""
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def read_calls(text: str, functions: Mapping[str, Mapping[str, Any]]) -> list[tuple[str, str]]:
    """Names and arguments, or nothing if the text is not calls of these functions."""
    with suppress(msgspec.DecodeError, RecursionError):
        if tagged := TAGGED_CALL.fullmatch(text):
            calls = [_from_tags(tagged[1], tagged[2], functions.get(tagged[1], {}))]
        else:
            calls = msgspec.json.decode(text, type=Call | list[Call])
        calls = calls if isinstance(calls, list) else [calls]
        if all(call.name in functions for call in calls):
            return [(call.name, to_json(_arguments(call))) for call in calls]
    return []


def _arguments(call: Call) -> dict[str, Any]:
    if isinstance(call.arguments, str):
        return msgspec.json.decode(call.arguments, type=dict[str, Any])
    return call.arguments or call.parameters or {}


def _from_tags(name: str, body: str, schema: Mapping[str, Any]) -> Call:
    """Text stands there without quotes, so only the schema tells 7 from "7"."""
    arguments: dict[str, Any] = dict(TAGGED_ARGUMENT.findall(body))
    known = schema.get("properties")
    for key, text in arguments.items():
        if not (isinstance(known, dict) and _takes_text(known.get(key))):
            with suppress(msgspec.DecodeError):
                arguments[key] = msgspec.json.decode(PYTHON_WORDS.get(text, text))
    return Call(name, arguments)


def _takes_text(schema: object) -> bool:
    match schema:
        case {"type": kind}:
            return "string" in str(kind)
        case {"anyOf": [*options]}:
            return any(map(_takes_text, options))
        case {"enum": [str(), *_]}:
            return True
    return False


class ObjectEnd:
    """Finds where a well-formed JSON object ends, in text that comes in pieces."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = self._escaped = False

    def find(self, piece: str) -> int | None:
        for index, letter in enumerate(piece, start=1):
            if self._in_string:
                self._in_string = self._escaped or letter != '"'
                self._escaped = not self._escaped and letter == "\\"
                continue
            self._in_string = letter == '"'
            self._depth += (letter == "{") - (letter == "}")
            if letter == "}" and not self._depth:
                return index
        return None
