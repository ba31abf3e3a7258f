"""A hookhost plugin that limits how many requests one client address may have open."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated

import hookspecs
from hookspecs import Count, Plugin, RequestError, hookimpl, option

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send


class RateLimit(Plugin):
    """Limit how many requests one client address may have open."""

    requires_api = (1, 1)

    class Options(hookspecs.Options, frozen=True):
        my_plugin_limit: Annotated[Count, option("Most open requests of one address.")] = 64

    options: Options

    @hookimpl
    def host_middleware(self, app: "ASGIApp") -> "ASGIApp":
        limit, open_requests = self.options.my_plugin_limit, Counter[str]()

        async def limited(scope: "Scope", receive: "Receive", send: "Send") -> None:
            address, _ = scope.get("client") or ("unknown", 0)
            if open_requests[address] >= limit and scope["path"] != "/health":
                raise RequestError(f"one address may have {limit} open requests", status=429)
            open_requests[address] += 1
            try:
                await app(scope, receive, send)
            finally:
                open_requests[address] -= 1
                if not open_requests[address]:
                    del open_requests[address]

        return limited
