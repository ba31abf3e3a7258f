"""Ties the engine's life to the server's."""

import asyncio
import inspect
import logging
from contextlib import suppress
from typing import Any

from hookhost_engine_compat.duck import call_if_present, describe, is_a, settle
from hookspecs import Context

logger = logging.getLogger(__name__)

HEALTH_SECONDS = 0.5
SHUTDOWN_SECONDS = 10


class Supervisor:
    """Stops the server when the engine dies, and the engine when the server stops."""

    def __init__(self, engine: Any, context: Context) -> None:
        self._engine = engine
        self._context = context
        self._stopping: object = None

    async def start(self) -> None:
        self._task = asyncio.create_task(self._watch())
        self._context.defer(self._shut_down)
        await asyncio.sleep(0)  # A task that is cancelled before it begins skips its `finally`.

    async def abort(self, request_id: str) -> None:
        try:
            await call_if_present(self._engine, "abort", request_id)
        except Exception as error:
            if not self._errored:
                logger.error("The engine failed to abort %s: %s", request_id, describe(error))

    def died(self, error: Exception) -> bool:
        """Whether a request's error means the engine's end. If so, the server stops."""
        dead = self._errored or is_a(error, "EngineDeadError")
        if dead:
            self._fail(error)
        return dead

    @property
    def _errored(self) -> bool:
        errored = getattr(self._engine, "errored", False)
        return bool(errored() if callable(errored) else errored)

    def _fail(self, error: BaseException) -> None:
        self._context.fail(f"its engine died: {describe(error)}")

    def _shut_down(self) -> None:
        if shutdown := getattr(self._engine, "shutdown", None):
            self._stopping = shutdown()
        if not inspect.isawaitable(self._stopping):
            self._task.cancel()

    async def _watch(self) -> None:
        try:
            self._fail(await self._death())
            await asyncio.Future()
        finally:
            # Deferred clean-up cannot await. But a loop that ends cancels the tasks that are left
            # and waits for them, so an async shutdown is finished here.
            async with asyncio.timeout(SHUTDOWN_SECONDS):
                await settle(self._stopping)

    async def _death(self) -> BaseException:
        try:
            while not self._errored:
                with suppress(NotImplementedError):
                    await call_if_present(self._engine, "check_health")
                await asyncio.sleep(HEALTH_SECONDS)
        except Exception as error:
            return error
        return getattr(self._engine, "dead_error", None) or RuntimeError("errored is set")
