"""Runs a plugin's ASGI middleware, and turns its exceptions into error responses."""

from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hookspecs import ConfigError
from host.api.errors import MEANT, error_response
from host.plugins.errors import blame_request


class PluginMiddleware:
    def __init__(self, app: ASGIApp, name: str, wrap: Callable[[ASGIApp], object]) -> None:
        inner = _answering_errors(app)  # A route's bug reaches the plugin as a 500.
        theirs = wrap(inner) or inner
        if not callable(theirs):
            raise ConfigError(f"plugin {name}: host_middleware must return an ASGI app")

        async def blamed(scope: Scope, receive: Receive, send: Send) -> None:
            with blame_request(name, "its middleware", *MEANT):
                await theirs(scope, receive, send)

        self._app = app
        self._wrapped = _answering_errors(blamed)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # If middleware failed on this scope, uvicorn would silently skip every lifespan.
        await (self._app if scope["type"] == "lifespan" else self._wrapped)(scope, receive, send)


def _answering_errors(app: ASGIApp) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        begun = False

        async def watch(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        try:
            await app(scope, receive, watch)
        except Exception as error:
            if begun:
                raise
            await error_response(error, scope)(scope, receive, send)

    return guarded
