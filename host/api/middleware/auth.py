"""`--api-key`."""

import hashlib
import hmac
import os

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from host.api.errors import error_response


def _digest(key: bytes) -> bytes:
    """Digests are compared, so that timing does not tell the key's length either."""
    return hashlib.sha256(key).digest()


class RequireKey:
    """Guards everything but `/health`, whoever added the route."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._digest = _digest(os.fsencode(key))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health" or self._has_key(scope):
            return await self._app(scope, receive, send)
        message = "send the API key as 'Authorization: Bearer KEY' or as 'x-api-key: KEY'"
        refusal = error_response(HTTPException(401, message, {"WWW-Authenticate": "Bearer"}), scope)
        return await refusal(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        keys = [headers.get(b"x-api-key", b""), token if scheme.lower() == b"bearer" else b""]
        return any(hmac.compare_digest(_digest(key), self._digest) for key in keys)
