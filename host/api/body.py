"""Reads a request's JSON body, within limits and off the event loop."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from fastapi import Request

from hookspecs import RequestError
from host.api.middleware.trace import trace_of
from host.api.routes.sessions import session_fields
from host.common.validation import MAX_NESTING, require_shallow
from host.frontend.fields import Fields
from host.frontend.frontend import Frontend

T = TypeVar("T")

MAX_BRACKETS = 10**6


async def read_body(frontend: Frontend, request: Request, prepare: Callable[[Fields], T]) -> T:
    data = await request.body()
    return await frontend.prepare(len(data), lambda: _parse(frontend, request, data), prepare)


def _parse(frontend: Frontend, request: Request, data: bytes) -> dict[str, Any]:
    brackets = data.count(b"[") + data.count(b"{")
    if brackets > MAX_BRACKETS:  # Parsing holds the GIL.
        raise RequestError(f"the body's JSON has more than {MAX_BRACKETS} opening brackets")
    try:
        body = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(f"the body is not a JSON object: {error}") from None
    except RecursionError:
        raise RequestError(f"the body's JSON is nested more than {MAX_NESTING} deep") from None
    trace_of(request.scope).body = body
    if brackets > MAX_NESTING:
        for name, value in body.items():
            require_shallow(name, value)
    if isinstance(body.get("model"), str):
        require_model(body["model"] or frontend.model_name, frontend.model_name)
    return body | session_fields(request.headers, body.get("session_id"))


def require_model(asked: str, served: str) -> None:
    if asked != served:
        raise RequestError(f"the model {asked!r} is not served here; {served!r} is", "model", 404)
