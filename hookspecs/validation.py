"""Checks outside data against msgspec types, and words errors as the host does."""

import difflib
import logging
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from hookspecs.errors import RequestError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_HINTS = 256
_hints: set[str] = set()


def convert(data: object, kind: type[T], strict: bool = True) -> T:
    """Build `kind` from plain values, or raise a `RequestError` that names the field at fault."""
    try:
        return msgspec.convert(data, kind, strict=strict, str_keys=True)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `")
        path = where.partition("$")[2].strip(".`")
        if missing := re.match(r"Object missing required field `(.+)`", problem):
            path, problem = f"{path}.{missing[1]}".lstrip("."), "this field is required"
        elif wrong := re.match("Invalid (?:enum )?value (.*)", problem):
            steps = re.findall(r"[^.\[\]]+", path)
            if allowed := dict.fromkeys(_choices(inspect.type_info(kind), steps)):
                problem = f"{wrong[1]:.100} is not supported; use {' or '.join(map(repr, allowed))}"
        field = re.split(r"[.\[]", path)[0]
        raise RequestError(f"{path}: {problem}" if path else problem, field or None) from None


def _choices(kind: inspect.Type, path: list[str]) -> Iterator[object]:
    """The named values that the place at `path` takes."""
    match kind:
        case inspect.Metadata():
            yield from _choices(kind.type, path)
        case inspect.UnionType():
            yield from (value for one in kind.types for value in _choices(one, path))
        case inspect.CollectionType() if path and path[0].isdigit():
            yield from _choices(kind.item_type, path[1:])
        case inspect.StructType() if path == [kind.tag_field]:
            yield kind.tag
        case inspect.StructType() if path:
            for field in kind.fields:
                if field.encode_name == path[0]:
                    yield from _choices(field.type, path[1:])
        case inspect.LiteralType() if not path:
            yield from kind.values


def log_hint(kind: str) -> None:
    """Log, the first time, that requests hold this and that it is ignored. Since API 1.1."""
    if (kind := kind[:80]) not in _hints and len(_hints) < _MAX_HINTS:
        _hints.add(kind)
        logger.info("Requests hold %a, a hint that does not change the reply here", kind)


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of an error message that offers the nearest known word, if one is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def describe(error: BaseException) -> str:
    """An exception on one line, with its notes."""
    text = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
    return " ".join(text.split()).rstrip(":")


def openapi_body(*kinds: type[msgspec.Struct]) -> dict[str, Any]:
    """The `openapi_extra` of a FastAPI route whose body has the fields of all these types."""
    schemas = [_schema(kind) for kind in kinds]
    schema = {
        "type": "object",
        "properties": {n: p for one in schemas for n, p in one["properties"].items()},
        "required": sorted({name for one in schemas for name in one["required"]}),
    }
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


class _Problem(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: int | str


class _Error(msgspec.Struct):
    error: _Problem


def openapi_reply(
    whole: type[msgspec.Struct],
    event: type[msgspec.Struct] | None = None,
    error: type[msgspec.Struct] | None = None,
) -> dict[str, Any]:
    """More `openapi_extra`: a route's reply, each `event` of its stream, and its errors."""
    content = {"application/json": {"schema": _schema(whole)}}
    if event:
        content["text/event-stream"] = {"schema": _schema(event)}
    failure = {
        "description": "An error",
        "content": {"application/json": {"schema": _schema(error or _Error)}},
    }
    return {"responses": {"200": {"content": content}, "default": failure}}


def _schema(kind: type[msgspec.Struct]) -> Any:
    """With its references written out, since a route cannot add components."""
    [root], components = msgspec.json.schema_components([kind], ref_template="{name}")

    def expand(node: Any) -> Any:
        if isinstance(node, list):
            return [expand(item) for item in node]
        if not isinstance(node, dict):
            return node
        own = {
            key: expand(value)
            for key, value in node.items()
            if key not in ("$ref", "discriminator")
        }
        return expand(components[node["$ref"]]) | own if "$ref" in node else own

    return expand(root)
