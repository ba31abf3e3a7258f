"""Checks outside data against msgspec types, with errors that name the field."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from hookspecs import RequestError

T = TypeVar("T")

MAX_NESTING = 64


def simplify(value: object) -> object:
    if isinstance(value, Path):
        return str(value)
    if hasattr(value, "tolist"):  # From numpy or torch.
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not plain data")


def to_plain(value: object) -> Any:
    try:
        return msgspec.to_builtins(value, str_keys=True, enc_hook=simplify)
    except TypeError as error:
        raise RequestError(str(error)) from None


def from_plain(kind: type, value: object) -> object:
    """The one type beyond msgspec's own that an option may have."""
    if kind is Path and isinstance(value, str | Path):
        return Path(value)
    raise TypeError(f"Expected `{kind.__name__}`, got `{type(value).__name__}`")


def convert(data: object, kind: type[T], strict: bool = True) -> T:
    """Build `kind` from plain values, or raise a `RequestError` that names the field at fault."""
    try:
        return msgspec.convert(data, kind, strict=strict, str_keys=True, dec_hook=from_plain)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `")
        path = where.partition("$")[2].strip(".`")
        if missing := re.match(r"Object missing required field `(.+)`", problem):
            path, problem = f"{path}.{missing[1]}".lstrip("."), "this field is required"
        field = re.split(r"[.\[]", path)[0]
        raise RequestError(f"{path}: {problem}" if path else problem, field or None) from None


def check(value: T) -> T:
    """Hold a struct to its constraints, which its constructor does not."""
    return convert(to_plain(value), type(value))


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of an error message that offers the nearest known word, if one is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def describe(error: BaseException) -> str:
    """An exception on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split()).rstrip(":")


def sendable(text: str) -> str:
    """Without the lone surrogates that UTF-8 cannot hold."""
    return text.encode(errors="backslashreplace").decode()


def require_shallow(field: str, value: object) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        nests = [item for item in level if isinstance(item, dict | list | tuple)]
        if not nests:
            return
        level = [item for one in nests for item in (one.values() if isinstance(one, dict) else one)]
    raise RequestError(f"{field} is nested more than {MAX_NESTING} deep", field)


def require_sendable(field: str, value: object) -> None:
    """JSON can hold what MessagePack cannot carry between processes."""
    try:
        msgspec.msgpack.encode(value, enc_hook=simplify)
    except OverflowError:
        raise RequestError(f"{field} holds an integer of more than 64 bits", field) from None
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{field} cannot be sent: {error}", field) from None
