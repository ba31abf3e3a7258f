"""Serves HTTP until a signal comes or the engine stops."""

import asyncio
import gc
import logging
import math
import re
import socket
from contextlib import suppress
from types import FrameType

import uvicorn
from prometheus_client import disable_created_metrics

from hookspecs import ConfigError, EngineError
from host.api.app import build_app
from host.api.listener import listen
from host.frontend.frontend import Frontend, open_frontend
from host.runtime.launcher import Launcher
from host.runtime.ranks import RankProcesses

logger = logging.getLogger(__name__)

SHUTTING_DOWN = "the server is shutting down"


class Server(uvicorn.Server):
    def __init__(self, frontend: Frontend, ranks: RankProcesses | None) -> None:
        self._app = build_app(frontend)
        config = uvicorn.Config(
            self._app,
            log_config=None,
            access_log=False,
            # Longer than clients' keep-alive, so that they close an idle connection first.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=math.ceil(frontend.config.shutdown_timeout) + 2,
        )
        super().__init__(config)
        self.failure: str | None = None  # Why the engine stopped, if nobody asked it to.
        self._frontend = frontend
        self._engine = frontend.engine
        self._ranks = ranks
        self._loop = asyncio.get_running_loop()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Let open requests finish, and then fail the rest. A second signal skips the wait."""
        again, self.should_exit = self.should_exit, True
        soon, seconds = self._loop.call_soon_threadsafe, self._frontend.config.shutdown_timeout
        if again:
            self._engine.fail(SHUTTING_DOWN)
        else:
            soon(self._loop.call_later, seconds, self._engine.fail, SHUTTING_DOWN)
        if self._ranks:
            soon(self._ranks.hurry if again else self._ranks.announce_drain)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        frontend, config = self._frontend, self._frontend.config
        await _require_distinct_metrics(frontend)
        [url] = [listen(listener, config) for listener in sockets or []]
        with suppress(SystemExit):  # uvicorn's way of saying that a lifespan raised.
            await super().startup(sockets)
        if not self.started:
            raise self._app.state.failure
        plugins = ", ".join(frontend.plugins.shown) or "none"
        logger.info(
            "Serving %s at %s with %s, plugins %s",
            frontend.model_name,
            url,
            frontend.summary,
            plugins,
        )

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.tasks and not self._engine.failure:
            logger.info(
                "Giving %d open request(s) %g s to finish; a second signal stops at once",
                len(self.server_state.tasks),
                self._frontend.config.shutdown_timeout,
            )
        await super().shutdown(sockets)

    async def exit_with_engine(self) -> None:
        await self._engine.failed.wait()
        # Ctrl-C may reach a plugin's engine too. That is a failure only if it costs a request.
        harmless = self.should_exit and not self.server_state.tasks
        if self._engine.failure != SHUTTING_DOWN and not harmless:
            self.failure = self._engine.failure
        self.should_exit = True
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
        server = Server(frontend, launcher.ranks)
        gc.freeze()
        watcher = asyncio.create_task(server.exit_with_engine())
        await server.serve([listener])
        watcher.cancel()
        if server.failure:
            raise EngineError(f"the engine stopped: {server.failure}")
