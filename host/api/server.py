"""Serves HTTP until a signal comes or the engine stops."""

import asyncio
import gc
import logging
import re
import socket
from contextlib import suppress
from types import FrameType

import uvicorn
from prometheus_client import disable_created_metrics

from hookspecs import ConfigError, EngineError
from host.api.app import build_app
from host.api.frontend import Frontend, open_frontend
from host.api.listener import listen
from host.engine.launcher import Launcher

logger = logging.getLogger(__name__)

DRAIN_SECONDS = 5
SHUTTING_DOWN = "the server is shutting down"


class Server(uvicorn.Server):
    def __init__(self, frontend: Frontend) -> None:
        self._app = build_app(frontend)
        config = uvicorn.Config(
            self._app,
            log_config=None,
            access_log=False,
            timeout_keep_alive=75,  # Longer than clients', so that they close an idle one first.
            timeout_graceful_shutdown=DRAIN_SECONDS + 2,
        )
        super().__init__(config)
        self.failure: str | None = None  # Why the engine stopped, if nobody asked it to.
        self._frontend = frontend
        self._engine = frontend.engine
        self._loop = asyncio.get_running_loop()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Give open requests a moment to end, and then an error. A second signal skips the wait."""
        delay = 0 if self.should_exit else DRAIN_SECONDS
        self.should_exit = True
        self._loop.call_soon_threadsafe(
            self._loop.call_later, delay, self._engine.fail, SHUTTING_DOWN
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        frontend, config = self._frontend, self._frontend.config
        await _require_distinct_metrics(frontend)
        [url] = [listen(listener, config) for listener in sockets or []]
        with suppress(SystemExit):  # uvicorn's way of saying that a lifespan raised.
            await super().startup(sockets)
        if not self.started:
            raise self._app.state.failure
        plugins = ", ".join(frontend.plugins.names) or "none"
        logger.info(
            "Serving %s at %s with %s, plugins %s",
            frontend.model_name,
            url,
            frontend.summary,
            plugins,
        )

    async def exit_with_engine(self) -> None:
        await self._engine.failed.wait()
        if not self.should_exit:
            self.should_exit, self.failure = True, self._engine.failure
        await asyncio.sleep(1)
        # Errors have gone out. What is still open is a client that neither sends nor reads.
        for connection in list(self.server_state.connections):
            connection.transport.abort()


async def _require_distinct_metrics(frontend: Frontend) -> None:
    texts = frontend.metrics.render(), await frontend.engine.metrics()
    ours, theirs = ({*re.findall(rb"^# TYPE (\S+)", text, re.MULTILINE)} for text in texts)
    for name in ours & theirs:
        raise ConfigError(f"the metric {name.decode()} exists in both the API and the engine")


async def serve(launcher: Launcher, listener: socket.socket) -> None:
    disable_created_metrics()
    async with open_frontend(launcher) as frontend:
        server = Server(frontend)
        gc.freeze()
        watcher = asyncio.create_task(server.exit_with_engine())
        await server.serve([listener])
        watcher.cancel()
        if server.failure:
            raise EngineError(f"the engine stopped: {server.failure}")
