"""The API process's handle on an engine: its open requests, and whether it is alive."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from typing import Any

from hookspecs import EngineError, GenerateOutput, GenerateRequest
from host.engine.structured.vocabulary import Vocabulary
from host.plugins.manager import Services
from host.runtime.messages import Call, Ready, ToEngine


class Inbox(asyncio.Queue[Any]):
    awaited = False
    """If so, a backlog is the event loop's, and not the receiver's."""
    overfull = False
    call_id = ""
    parked = False

    async def receive(self) -> Any:
        self.awaited = True
        item = await self.get()
        self.awaited = False
        if isinstance(item, Exception):
            raise item
        return item


class EngineHandle(ABC):
    def __init__(self) -> None:
        self.failure: str | None = None
        self.failed = asyncio.Event()
        self.variants: Sequence[str] = ()
        """The names that a request's `variant` may have."""
        self._loop = asyncio.get_running_loop()
        self._tickets = itertools.count()
        self._inboxes: dict[int, Inbox] = {}

    @abstractmethod
    async def ready(self, services: Services) -> Ready:
        """Wait for the model to load. This comes before any other call."""

    @abstractmethod
    def generate(
        self, request: GenerateRequest, accepted: Callable[[], None]
    ) -> AsyncGenerator[GenerateOutput]:
        """`accepted` is called before any output, and only after a constraint has compiled."""

    @abstractmethod
    async def ask(self, question: Callable[[int], ToEngine]) -> Any:
        """Send the message that `question` makes of a new ticket, and return the reply."""

    @abstractmethod
    async def metrics(self) -> bytes: ...

    async def use_vocabulary(self, vocabulary: Vocabulary, unknown_ids: Set[int]) -> None:  # noqa: B027
        """Called once after `ready`, for an engine that does not read the tokenizer itself."""

    @abstractmethod
    def park_call(self, call_id: str, parked: bool) -> None:
        """Say whether a call's client is behind, so that its unread output stays bounded."""

    async def call(self, name: str, /, **arguments: object) -> Any:
        return await self.ask(lambda ticket: Call(ticket, name, arguments))

    def require_alive(self) -> None:
        if self.failure:
            raise EngineError(f"the engine stopped: {self.failure}")

    def require_healthy(self) -> None:
        """Alive, and not stuck as far as can be told. It does not wait for the engine."""
        self.require_alive()

    def fail(self, reason: str) -> None:
        """End every open request and refuse new ones. Any thread may call it."""
        with suppress(RuntimeError):  # The loop has closed, so nobody is left to tell.
            self._loop.call_soon_threadsafe(self._fail, reason)

    def close(self) -> None:
        self._fail("it was shut down")

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        self.failed.set()
        for inbox in self._inboxes.values():
            inbox.put_nowait(EngineError(f"the engine stopped: {self.failure}"))

    @contextmanager
    def _inbox(self) -> Iterator[tuple[int, Inbox]]:
        self.require_alive()
        ticket = next(self._tickets)
        self._inboxes[ticket] = Inbox()
        try:
            yield ticket, self._inboxes[ticket]
        finally:
            del self._inboxes[ticket]
