"""Writes text and JSON Schemas in llguidance's Lark, as the host does. Since API 1.1."""

from collections.abc import Mapping
from typing import Any

import msgspec

LARGEST_INTEGER = 9 * 10**18
NOTES = {"type", "title", "description", "default", "examples", "format"}
LOWER, UPPER = {"minimum", "exclusiveMinimum"}, {"maximum", "exclusiveMaximum"}
ANY_TEXT = "binary", "directory-path", "file-path", "password", "path"
NO_LEAP_SECOND = "^[^:]*:[0-9]{2}:[0-5]"
# Where any amount of white space is allowed, small models write it until their tokens run out.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def literal(text: str) -> str:
    """An expression that matches this text."""
    return msgspec.json.encode(text).decode().replace("\x7f", "\\u007f")


def json_rule(schema: Mapping[str, Any]) -> str:
    """An expression that matches the schema's values, as JSON on one line."""
    return "%json " + msgspec.json.encode(adapt(schema) | {"x-guidance": JSON_STYLE}).decode()


def adapt(node: Any) -> Any:
    """A schema as llguidance and small models need it. It is never more permissive."""
    if isinstance(node, list):
        return [adapt(item) for item in node]
    if not isinstance(node, Mapping):
        return node
    if node == {"not": {}}:
        return {"enum": []}  # No value fits either, and llguidance has no "not".
    schema = {
        key: value if key in ("const", "enum") else adapt(value)
        for key, value in node.items()
        if not _asks_nothing(node, key)
    }
    if schema.get("format") in ("date-time", "time"):  # Most parsers refuse a 60th second.
        schema.setdefault("pattern", NO_LEAP_SECOND)
    if schema.get("type") in ("integer", ["integer"], ["integer", "null"], ["null", "integer"]):
        return _bounded(schema)
    return schema


def _asks_nothing(schema: Mapping[str, Any], keyword: str) -> bool:
    """Rewrite forms that schema generators produce and llguidance rejects."""
    match keyword, schema[keyword]:
        case "uniqueItems", False:
            return schema.get("type") == "array"
        case "propertyNames", names:
            return schema.get("type") == "object" and names == {"type": "string"}
        case "format", name:
            return name in ANY_TEXT
    return False


def _bounded(integer: dict[str, Any]) -> dict[str, Any]:
    """Bound an unbounded number at about 64 bits, since small models can write digits for ever."""
    bounds = [integer[key] for key in integer.keys() & (LOWER | UPPER)]
    modest = all(isinstance(one, int | float) and abs(one) < LARGEST_INTEGER for one in bounds)
    if not (modest and integer.keys() <= NOTES | LOWER | UPPER):
        return integer
    lower = {} if integer.keys() & LOWER else {"minimum": -LARGEST_INTEGER}
    upper = {} if integer.keys() & UPPER else {"maximum": LARGEST_INTEGER}
    return integer | lower | upper
