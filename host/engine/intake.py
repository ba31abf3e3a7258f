"""Passes requests to the core. One with a constraint waits while a thread compiles that."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from hookspecs import GenerateRequest, RequestError
from host.engine import messages, trial
from host.engine.constraints import Cursor, Grammars
from host.engine.core import Core
from host.grammar import refusal
from host.lanes import Lanes
from host.validation import describe

LARGE_GRAMMAR = 2**14


class Intake:
    def __init__(self, core: Core, send: Callable[[messages.FromEngine], None]) -> None:
        self.grammars = Grammars(messages.Vocabulary("{}", 0, 0))  # Until the real one comes.
        self._core = core
        self._send = send
        self._lanes = Lanes(LARGE_GRAMMAR, stack_bytes=2 * trial.STACK_BYTES)
        self._compiling: dict[int, tuple[GenerateRequest, Future[Cursor]]] = {}
        self._compiled: deque[int] = deque()

    def add(self, ticket: int, request: GenerateRequest) -> None:
        if not (constraint := request.sampling.structured_outputs):
            return self._core.add(ticket, request)
        lark = constraint.grammar or ""
        future = self._lanes.submit(len(lark), partial(self.grammars.start, lark))
        self._compiling[ticket] = request, future
        return future.add_done_callback(partial(self._notify, ticket))

    def abort(self, ticket: int) -> None:
        if waiting := self._compiling.pop(ticket, None):
            waiting[1].cancel()
        self._core.abort(ticket)

    def update(self) -> None:
        """Accept or refuse the requests whose grammars are ready."""
        while self._compiled:
            ticket = self._compiled.popleft()
            if not (waiting := self._compiling.pop(ticket, None)):
                continue
            request, future = waiting
            if error := future.exception():
                meant = error if isinstance(error, RequestError) else refusal(describe(error))
                self._send(messages.Refusal.of(ticket, meant))
            else:
                self._core.add(ticket, request, future.result())
                self._send(messages.Reply(ticket, None))

    def _notify(self, ticket: int, _: Future[Cursor]) -> None:
        self._compiled.append(ticket)
        self._core.transfers.leases.wake()
