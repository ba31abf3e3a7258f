"""Checks outside data against msgspec types, and words errors as the host does."""

import difflib
import re
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from hookspecs.errors import RequestError

T = TypeVar("T")


def convert(data: object, kind: type[T], strict: bool = True) -> T:
    """Build `kind` from plain values, or raise a `RequestError` that names the field at fault."""
    try:
        return msgspec.convert(data, kind, strict=strict, str_keys=True)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `")
        path = where.partition("$")[2].strip(".`")
        if missing := re.match(r"Object missing required field `(.+)`", problem):
            path, problem = f"{path}.{missing[1]}".lstrip("."), "this field is required"
        field = re.split(r"[.\[]", path)[0]
        raise RequestError(f"{path}: {problem}" if path else problem, field or None) from None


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
