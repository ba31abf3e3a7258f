"""Keeps a pause or new weights from falling between the choices of one call."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar

PATIENCE_SECONDS = 30
"""A wrapper may hold a choice back for any time, and must not hold up an admin's call for ever."""

_within_call = ContextVar("within_call", default=False)


class SubmitBarrier:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._quiet = asyncio.Event()
        self._quiet.set()
        self._calls = 0

    @asynccontextmanager
    async def submitting(self) -> AsyncIterator[None]:
        async with self._turn:
            self._calls += 1
            self._quiet.clear()
        token = _within_call.set(True)
        try:
            yield
        finally:
            _within_call.reset(token)
            self._calls -= 1
            if not self._calls:
                self._quiet.set()

    async def between_calls(self) -> None:
        """What the caller sends before it next awaits splits no call."""
        if not _within_call.get():  # Else a wrapper would wait for itself.
            async with self._turn:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._quiet.wait(), PATIENCE_SECONDS)
