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


class NoThread(RequestError):
    """Anthropic's SDK answers this error by sending the whole conversation again."""

    def __init__(self) -> None:
        super().__init__("this server keeps no threads; send the whole conversation", "thread", 404)


def error_body(error: Exception) -> dict[str, Any]:
    message, status = str(error), 503 if isinstance(error, EngineError) else 500
    if isinstance(error, RequestError):
        status = error.status
    if isinstance(error, ContextLengthError):  # Clients read both numbers, to know what to cut.
        message = f"prompt is too long: {error.needed} tokens > {error.limit} maximum"
    kind = TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    details = {"details": {"error_code": "thread_not_found"}} if isinstance(error, NoThread) else {}
    return {"type": "error", "error": {"type": kind, "message": message, **details}}
