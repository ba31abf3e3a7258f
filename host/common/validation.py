"""Makes values plain, and checks that they can travel between processes."""

from collections.abc import Container
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from hookspecs import RequestError
from hookspecs.validation import convert

T = TypeVar("T")

MAX_NESTING = 64


class QuotingError(RequestError):
    """After its first colon, the message may quote a prompt. The log leaves that part out."""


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


def check(value: T) -> T:
    """Validate a struct's constraints, which its constructor does not do."""
    return convert(to_plain(value), type(value))


def sendable(text: str) -> str:
    """Without the lone surrogates that UTF-8 cannot hold."""
    return text.encode(errors="backslashreplace").decode()


def require_variant(name: str | None, served: Container[str]) -> None:
    if name is not None and name not in served:
        raise RequestError(f"the model {name!r} is not served here", "model", 404)


def require_shallow(field: str, value: object) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        nests = [item for item in level if isinstance(item, dict | list | tuple)]
        if not nests:
            return
        level = [item for one in nests for item in (one.values() if isinstance(one, dict) else one)]
    raise RequestError(f"{field} is nested more than {MAX_NESTING} deep", field)


def require_sendable(field: str, value: object) -> None:
    """Refuse JSON values that MessagePack cannot carry between processes."""
    try:
        msgspec.msgpack.encode(value, enc_hook=simplify)
    except OverflowError:
        raise RequestError(f"{field} holds an integer of more than 64 bits", field) from None
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{field} cannot be sent: {error}", field) from None
