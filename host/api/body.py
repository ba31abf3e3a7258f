"""Reads a request's JSON body, within limits and off the event loop."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from fastapi import Request

from hookspecs import RequestError
from host.api.middleware.trace import trace_of
from host.api.reply import disconnect
from host.api.routes.sessions import session_fields
from host.common.thread_pools import MEDIUM_SHARE
from host.common.validation import MAX_NESTING, require_shallow
from host.frontend.fields import Fields
from host.frontend.frontend import LARGE_BODY, Frontend

T = TypeVar("T")

MAX_BRACKETS, MAX_STRINGS = 10**6, 2**19
"""Parsing holds the GIL, so these are counted first."""
MAX_FIELDS = 4096


async def read_body(frontend: Frontend, request: Request, prepare: Callable[[Fields], T]) -> T:
    data = await request.body()
    work = frontend.prepare(len(data), lambda: _parse(frontend, request, data), prepare)
    if len(data) < LARGE_BODY // MEDIUM_SHARE:
        return await work
    working, leaving = asyncio.create_task(work), asyncio.create_task(disconnect(request.receive))
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise RequestError("the client left before its body was read")
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


def _parse(frontend: Frontend, request: Request, data: bytes) -> dict[str, Any]:
    brackets = data.count(b"[") + data.count(b"{")
    if brackets > MAX_BRACKETS:
        raise RequestError(f"the body's JSON has more than {MAX_BRACKETS} opening brackets")
    if data.count(b'"') - data.count(b'\\"') > 2 * MAX_STRINGS:
        raise RequestError(f"the body's JSON has more than {MAX_STRINGS} keys and strings")
    try:
        body = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(f"the body is not a JSON object: {error}") from None
    except RecursionError:
        raise RequestError(f"the body's JSON is nested more than {MAX_NESTING} deep") from None
    trace_of(request.scope).body = body
    if len(body) > MAX_FIELDS:
        raise RequestError(f"the body has {len(body)} fields, and the limit is {MAX_FIELDS}")
    if brackets > MAX_NESTING:
        for name, value in body.items():
            require_shallow(name, value)
    if isinstance(body.get("model"), str):
        frontend.variant_of(body["model"])
    return body | session_fields(request.headers, body)
