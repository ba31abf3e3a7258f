"""Errors in Anthropic's shape."""

from typing import Any

from hookspecs import ContextLengthError, EngineError, RequestError

TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(error: Exception) -> dict[str, Any]:
    message, status = str(error), 503 if isinstance(error, EngineError) else 500
    if isinstance(error, RequestError):
        status = error.status
    if isinstance(error, ContextLengthError):  # Clients read both numbers, to know what to cut.
        message = f"prompt is too long: {error.needed} tokens > {error.limit} maximum"
    kind = TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}}
