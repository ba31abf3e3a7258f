"""Holds a request back from the core while a thread compiles its constraint."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from copy import copy
from functools import partial

from hookspecs import GenerateRequest, RequestError
from hookspecs.validation import describe
from host.common.thread_pools import SizedPools
from host.engine.core import Core
from host.engine.structured import compile_check
from host.engine.structured.constraints import Cursor, Grammars
from host.engine.structured.grammar import refusal
from host.engine.structured.vocabulary import Vocabulary

LARGE_GRAMMAR = 2**14
CACHED_GRAMMARS = 32


class Compiler:
    def __init__(self, core: Core, answer: Callable[[int, RequestError | None], None]) -> None:
        """`answer` gets a ticket once its grammar has compiled, with the error if it has not."""
        # A placeholder, until the API process sends the vocabulary.
        self.grammars = Grammars(Vocabulary("{}", 0, 0, []))
        self._core = core
        self._answer = answer
        self._pools = SizedPools(LARGE_GRAMMAR, stack_bytes=2 * compile_check.STACK_BYTES)
        self._latest: dict[str, Future[Cursor]] = {}  # Failed and unfinished ones too.
        self._waiting: dict[int, tuple[GenerateRequest, Future[Cursor]]] = {}
        self._compiled: deque[int] = deque()

    def __contains__(self, ticket: object) -> bool:
        return ticket in self._waiting or ticket in self._core

    def add(self, ticket: int, request: GenerateRequest) -> None:
        if constraint := request.sampling.structured_outputs:
            future = self._compile(constraint.grammar or "")
            self._waiting[ticket] = request, future
            future.add_done_callback(partial(self._notify, ticket))
        else:
            self._core.add(ticket, request)

    def abort(self, ticket: int) -> None:
        _, future = self._waiting.pop(ticket, (None, None))
        if future and all(other is not future for _, other in self._waiting.values()):
            future.cancel()
        self._core.abort(ticket)

    def update(self) -> None:
        """Accept or refuse the requests whose grammars are ready."""
        while self._compiled:
            ticket = self._compiled.popleft()
            if ticket not in self._waiting or not self._waiting[ticket][1].done():
                continue
            request, future = self._waiting.pop(ticket)
            if error := future.exception():
                meant = error if isinstance(error, RequestError) else refusal(describe(error))
                self._answer(ticket, meant)
            else:
                self._core.add(ticket, request, copy(future.result()))
                self._answer(ticket, None)

    def _compile(self, lark: str) -> Future[Cursor]:
        future = self._latest.pop(lark, None)
        if not future or future.cancelled():
            future = self._pools.submit(len(lark), partial(self.grammars.start, lark))
        self._latest[lark] = future
        if len(self._latest) > CACHED_GRAMMARS:
            del self._latest[next(iter(self._latest))]
        return future

    def _notify(self, ticket: int, _: Future[Cursor]) -> None:
        self._compiled.append(ticket)
        self._core.transfers.leases.wake()
