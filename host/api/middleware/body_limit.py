"""`--max-body-mb`, and the time that a body may take."""

import asyncio

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from host.api import listener


class LimitBody:
    """Refuses a body as soon as a route reads it, whoever added the route."""

    def __init__(self, app: ASGIApp, mebibytes: int) -> None:
        self._app = app
        self._mebibytes = mebibytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        declared, seen = int(dict(scope["headers"]).get(b"content-length", 0)), 0

        arriving = True

        async def count() -> Message:
            nonlocal seen, arriving
            self._require_within(declared)
            try:
                async with asyncio.timeout(listener.STALL_SECONDS if arriving else None):
                    message = await receive()
            except TimeoutError:
                problem = f"no more of the body arrived for {listener.STALL_SECONDS} s"
                raise HTTPException(408, problem, {"Connection": "close"}) from None
            arriving = message.get("more_body", False)
            seen += len(message.get("body", b""))
            self._require_within(seen)
            return message

        return await self._app(scope, count, send)

    def _require_within(self, size: int) -> None:
        if size > self._mebibytes * 2**20:
            problem = f"the body is larger than {self._mebibytes} MiB, the server's --max-body-mb"
            raise HTTPException(413, problem)
