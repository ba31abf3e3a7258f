"""Serves HTTP until a signal comes or the engine stops."""

import asyncio
import gc
import logging
import socket
from types import FrameType

import uvicorn
from prometheus_client import disable_created_metrics

from hookspecs import EngineError
from host.api.app import build_app
from host.api.frontend import Frontend, open_frontend
from host.api.listener import listen
from host.engine.launcher import EngineProcess

logger = logging.getLogger(__name__)

DRAIN_SECONDS = 5
SHUTTING_DOWN = "the server is shutting down"


class Server(uvicorn.Server):
    def __init__(self, frontend: Frontend) -> None:
        config = uvicorn.Config(
            build_app(frontend),
            log_config=None,
            access_log=False,
            timeout_keep_alive=75,  # Longer than clients', so that they close an idle one first.
            timeout_graceful_shutdown=DRAIN_SECONDS + 1,
        )
        super().__init__(config)
        self._engine = frontend.engine
        self._loop = asyncio.get_running_loop()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Give open requests a moment to end, and then an error. A second signal skips the wait."""
        delay = 0 if self.should_exit else DRAIN_SECONDS
        self.should_exit = True
        self._loop.call_soon_threadsafe(
            self._loop.call_later, delay, self._engine.fail, SHUTTING_DOWN
        )

    async def exit_with_engine(self) -> str | None:
        """Wait for the engine to stop, and say why unless it was asked to."""
        await self._engine.failed.wait()
        expected, self.should_exit = self.should_exit, True
        return None if expected else self._engine.failure


async def serve(process: EngineProcess, listener: socket.socket) -> None:
    disable_created_metrics()
    async with open_frontend(process) as frontend:
        server, config = Server(frontend), frontend.config
        url = listen(listener, config)
        logger.info(
            "Serving %s at %s with ops %s, %s, %s threads, a context of %s, KV for %s tokens, %s",
            *(frontend.model_name, url, frontend.backend, config.dtype, config.threads),
            *(config.max_model_len, config.kv_cache_tokens),
            f"plugins {', '.join(frontend.plugins.names) or 'none'}",
        )
        gc.freeze()
        watcher = asyncio.create_task(server.exit_with_engine())
        await server.serve([listener])
        if watcher.done() and (reason := watcher.result()):
            raise EngineError(f"the engine stopped: {reason}")
        watcher.cancel()
