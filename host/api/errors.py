"""Errors in OpenAI's shape."""

import logging
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from hookspecs import EngineError, RequestError
from hookspecs.validation import describe
from host.api.middleware.trace import trace_of
from host.common.validation import QuotingError
from host.plugins.errors import FAULTS, PluginError

logger = logging.getLogger(__name__)

ERROR_SHAPES = "hookhost.error_shapes"
"""The scope's key for each plugin's name, path and shape."""
TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
MEANT = RequestError, RequestValidationError, HTTPException, ClientDisconnect, EngineError
"""What a route raises on purpose."""


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def explain(error: Exception) -> tuple[int, dict[str, Any]]:
    """An error's status and body."""
    field = code = None
    if isinstance(error, RequestError):
        status, message, field, code = error.status, str(error), error.field, error.code
    elif isinstance(error, RequestValidationError):  # From a plugin's route.
        place, problem = error.errors()[0]["loc"], error.errors()[0]["msg"]
        field = ".".join(map(str, place[1:] or place))
        status, message = 422, f"{field}: {problem}"
    elif isinstance(error, HTTPException):
        status, message = error.status_code, str(error.detail)
    elif isinstance(error, ClientDisconnect):
        status, message = 400, "the client left before its body had arrived"
    elif isinstance(error, EngineError):
        status, message = 503, str(error)
    else:
        status, message = 500, str(error) if isinstance(error, PluginError) else describe(error)
    kind = TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    body = {"message": message, "type": kind, "param": field, "code": code or status}
    return status, {"error": body}


def report(error: Exception, scope: Scope) -> None:
    """Record it in the trace, and log it if it is a bug."""
    trace = trace_of(scope)
    if not isinstance(error, MEANT):
        logger.error("Request %s failed", trace.id, exc_info=error)
    status, body = explain(error)
    if status >= 400:
        kind = QuotingError if isinstance(error, QuotingError) else RequestError
        trace.error = kind(body["error"]["message"], body["error"]["param"], min(status, 599))
    if trace.status:
        trace.notes.append(f"ended by error {status}")


def error_response(error: Exception, scope: Scope) -> Response:
    report(error, scope)
    status, body = explain(error)
    response = json_response(_reshaped(error, status, body, scope), status)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    if status == 429:
        response.headers.setdefault("Retry-After", "1")
    return response


def _reshaped(error: Exception, status: int, body: dict[str, Any], scope: Scope) -> object:
    """Under a path for which a plugin has called `shape_errors`, its body."""
    for plugin, path, shape in scope[ERROR_SHAPES]:
        if status >= 400 and f"{scope['path']}/".startswith(f"{path}/"):
            try:
                given = error if isinstance(error, RequestError) else trace_of(scope).error
                return msgspec.Raw(msgspec.json.encode(shape(given)))
            except FAULTS:
                logger.exception("Plugin %s failed in shape_errors", plugin)
    return body


def handle_errors(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        return error_response(error, request.scope)

    for kind in (*MEANT, PluginError, Exception):
        app.add_exception_handler(kind, handle)
