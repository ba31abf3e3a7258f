"""A tool call as models write it: JSON between two markers, or XML-like tags."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

CALL_START, CALL_END = "<tool_call>", "</tool_call>"
CALL_HEAD = re.compile(r'\s*\{\s*"name":\s*"([^"]+)",\s*"arguments":\s*(?=\{)')
"""Up to the arguments, as `call_head` writes it."""

INSIDE = r"((?:(?!</?(?:function|parameter)[=>]).)*?)"
TAGGED_ARGUMENT = re.compile(rf"\s*<parameter=([^>\n]+)>\n?{INSIDE}\n?</parameter>", re.DOTALL)
TAGGED_CALL = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
JSON_TYPES: dict[type, set[str]] = {
    bool: {"boolean"},
    dict: {"object"},
    float: {"number"},
    int: {"integer", "number"},
    list: {"array"},
    str: set(),  # Its quotes would be part of the text.
    type(None): {"null"},
}


class Call(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    arguments: dict[str, Any] | str | None = None
    parameters: dict[str, Any] | None = None
    """What some models call the arguments."""
    id: Any = None
    type: Any = None


def call_head(name: str) -> str:
    return f'\n{{"name": "{name}", "arguments": '


def to_json(value: object) -> str:
    """With a space after each separator, as models have seen it."""
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def read_calls(text: str, functions: Mapping[str, Mapping[str, Any]]) -> list[tuple[str, str]]:
    """Names and arguments, or nothing if the text is not calls of these functions."""
    with suppress(msgspec.DecodeError, RecursionError):
        tagged = TAGGED_CALL.fullmatch(text)
        if tagged and not TAGGED_ARGUMENT.sub("", tagged[2]).strip():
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
        types = _types(known.get(key) if isinstance(known, dict) else None, schema, set())
        with suppress(msgspec.DecodeError):
            value = msgspec.json.decode(PYTHON_WORDS.get(text, text))
            if "string" not in types or types & JSON_TYPES[type(value)]:
                arguments[key] = value
    return Call(name, arguments)


def _types(schema: object, root: Mapping[str, Any], seen: set[str]) -> set[str]:
    """Each reference is followed once: they may form a cycle."""
    match schema:
        case {"type": str(kind)}:
            return {kind}
        case {"type": [*kinds]}:
            return set(map(str, kinds))
        case {"anyOf": [*options]} | {"oneOf": [*options]} | {"allOf": [*options]}:
            return {kind for option in options for kind in _types(option, root, seen)}
        case {"enum": [str(), *_]} | {"const": str()}:
            return {"string"}
        case {"$ref": str(path)} if path not in seen:
            seen.add(path)
            target: Any = root
            for step in path.split("/")[1:]:
                target = target.get(step) if isinstance(target, Mapping) else None
            return _types(target, root, seen)
    return set()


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
