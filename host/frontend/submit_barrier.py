"""Keeps a pause or a weight update from falling between the choices of one call."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

PATIENCE_SECONDS = 30
"""A wrapper may delay a choice for any time, and must not block an admin's call for ever."""


class SubmitBarrier:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._quiet = asyncio.Event()
        self._quiet.set()
        self._holders: dict[str, str | None] = {}
        """For each choice that is being submitted, the plugin whose wrapper has it."""

    @asynccontextmanager
    async def submitting(self, request_ids: Sequence[str]) -> AsyncIterator[None]:
        async with self._turn:
            self._holders |= dict.fromkeys(request_ids)
            self._quiet.clear()
        try:
            yield
        finally:
            for request_id in request_ids:
                del self._holders[request_id]
            if not self._holders:
                self._quiet.set()

    def hand_to(self, plugin: str | None, request_id: str) -> None:
        if request_id in self._holders:
            self._holders[request_id] = plugin

    async def between_calls(self, plugin: str | None = None) -> None:
        """What the caller sends before it next awaits splits no call."""
        if plugin and plugin in self._holders.values():
            return  # Its wrapper would wait for itself.
        async with self._turn:
            with suppress(TimeoutError):
                # In Python 3.11, `wait_for` can swallow the cancellation of a caller that left.
                async with asyncio.timeout(PATIENCE_SECONDS):
                    await self._quiet.wait()
