"""Tells plugins of requests that ended in an error, even before any wrapper saw them."""

import logging
from collections.abc import Sequence

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hookspecs import RequestError
from host.api.middleware.trace import trace_of
from host.frontend.context import Listener
from host.plugins.errors import FAULTS

logger = logging.getLogger(__name__)


class ReportRefusals:
    def __init__(self, app: ASGIApp, listeners: Sequence[tuple[str, Listener]]) -> None:
        self._app = app
        self._listeners = listeners

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch(message: Message) -> None:
            status, trace = message.get("status", 0), trace_of(scope)
            if status >= 400 and (body := trace.body) is not None:
                error = trace.error or RequestError("a plugin gave this status", None, status)
                for plugin, listener in self._listeners:
                    try:
                        listener(body, error)
                    except FAULTS:
                        logger.exception("Plugin %s failed in on_refusal", plugin)
            await send(message)

        await self._app(scope, receive, watch if self._listeners else send)
