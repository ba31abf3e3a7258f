"""What a plugin is given in a server's API process."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from fastapi import Request, Response

from host.api.body import read_body
from host.api.errors import MEANT
from host.api.reply import Reply
from host.frontend.context import ApiContext
from host.plugins.errors import blame_request


class ServerContext(ApiContext):
    """Implements `hookspecs.ApiContext`."""

    async def read_body(self, request: Request) -> dict[str, Any]:
        return await read_body(self._frontend, request, lambda fields: fields.given)

    def reply(
        self,
        chunks: AsyncGenerator[bytes],
        *,
        stream: bool,
        summary: Callable[[], str] = str,
        keep_alive: Callable[[], bytes] | None = None,
    ) -> Response:
        async def blamed() -> AsyncGenerator[bytes]:
            with blame_request(self._name, "its route", *MEANT):
                async with aclosing(chunks):
                    async for chunk in chunks:
                        if not isinstance(chunk, bytes):
                            raise TypeError(f"it yielded a {type(chunk).__name__}, and not bytes")
                        yield chunk

        interval = self.config.sse_keep_alive_interval
        return Reply(blamed(), stream, summary, interval, keep_alive)
