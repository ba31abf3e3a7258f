"""Gives each request an id, which appears in its response and in its log line."""

import logging
import re
import time
import uuid
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hookspecs import Metrics, RequestError
from host.common.validation import QuotingError

logger = logging.getLogger(__name__)

SCOPE_KEY = "hookhost.trace"
HEADER = b"x-request-id"
USABLE_ID = re.compile(rb"[!-~]{1,200}")
LONGEST_REASON = 300
POLLED = {"/health", "/metrics"}


@dataclass
class Trace:
    id: str
    status: int = 0
    finished: bool = False
    notes: list[str] = field(default_factory=list)
    """It is logged, so it must never hold a client's text."""
    body: dict[str, Any] | None = None
    """Its JSON, once a route has read it."""
    error: RequestError | None = None
    """What the client was told, if the host made the error."""


def trace_of(scope: Scope) -> Trace:
    trace: Trace = scope[SCOPE_KEY]
    return trace


class TraceRequests:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._errors = metrics.counter("request_errors", "HTTP requests that failed.", ["status"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        sent = dict(scope["headers"]).get(HEADER, b"")
        trace = Trace(sent.decode() if USABLE_ID.fullmatch(sent) else f"req-{uuid.uuid4().hex}")
        scope[SCOPE_KEY] = trace

        if scope["type"] == "websocket":
            return await self._app(scope, receive, send)

        async def stamp(message: Message) -> None:
            if message["type"] == "http.response.start":
                trace.status = message["status"]
                headers = [*message.get("headers", ()), (HEADER, trace.id.encode())]
                message = {**message, "headers": headers}
            else:
                trace.finished = not message.get("more_body")
            await send(message)

        began = time.monotonic()
        try:
            return await self._app(scope, receive, stamp)
        finally:
            status = trace.error.status if trace.error else trace.status
            if scope["path"] not in POLLED or 400 <= status < 500:
                if status >= 400:
                    self._errors.labels(str(status)).inc()
                _log(scope, trace, time.monotonic() - began)


def _log(scope: Scope, trace: Trace, seconds: float) -> None:
    route = f"{scope['method']} {quote(scope['path'][:200], errors='replace')}"
    outcome = trace.status if trace.finished else "aborted"
    notes = "".join(f", {note}" for note in trace.notes)
    if client := scope.get("client"):
        notes += f", from {quote(client[0][:64], safe=':', errors='replace')}"
    if error := trace.error:
        reason = str(error).partition(":")[0] if isinstance(error, QuotingError) else str(error)
        notes += f": {reason[:LONGEST_REASON]!r}"
    logger.info("Request %s: %s %s in %.3f s%s", trace.id, route, outcome, seconds, notes)
