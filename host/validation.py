"""Checks outside data against msgspec types, with errors that name the field."""

import difflib
import re
from collections.abc import Iterable
from typing import TypeVar

import msgspec

from hookspecs import RequestError

T = TypeVar("T")


def convert(data: object, kind: type[T]) -> T:
    """Build `kind` from plain values, or raise a `RequestError` that names the field at fault."""
    try:
        return msgspec.convert(data, kind, str_keys=True)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `")
        path = where.partition("$")[2].strip(".`")
        if missing := re.match(r"Object missing required field `(.+)`", problem):
            path, problem = f"{path}.{missing[1]}".lstrip("."), "this field is required"
        field = re.split(r"[.\[]", path)[0]
        raise RequestError(f"{path}: {problem}" if path else problem, field or None) from None


def check(value: T) -> T:
    """Hold a struct to its constraints, which its constructor does not."""
    try:
        return convert(msgspec.to_builtins(value, str_keys=True), type(value))
    except TypeError as error:
        raise RequestError(f"{type(value).__name__}: {error}") from None


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of an error message that offers the nearest known word, if one is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def describe(error: BaseException) -> str:
    """An exception on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split()).rstrip(":")
