"""Holds a request back from the core while a thread compiles its constraint."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from copy import copy
from functools import partial

from hookspecs import GenerateRequest, RequestError
from hookspecs.validation import describe
from host.common.thread_pools import DeepPool
from host.engine.core import Core
from host.engine.structured import trial
from host.engine.structured.constraints import Cursor, Grammars
from host.engine.structured.grammar import refusal
from host.engine.structured.vocabulary import Vocabulary

QUICK_SECONDS, SLOW_SECONDS = 0.5, 4.5
"""CPU time for a first and a second trial. With the real compilation, the sum is under 10 s."""
SLOW_NICENESS = 9
CACHED_GRAMMARS = 32
TOO_SLOW = "it takes too long to compile; use fewer rules, optional properties or tools"


class Compiler:
    """A grammar that proves slow starts again on other threads, so quick ones need not wait."""

    def __init__(self, core: Core, answer: Callable[[int, RequestError | None], None]) -> None:
        """`answer` gets a ticket once its grammar has compiled, with the error if it has not."""
        # A placeholder, until the API process sends the vocabulary.
        self.grammars = Grammars(Vocabulary("{}", 0, 0, []))
        self._core = core
        self._answer = answer
        stack = 2 * trial.STACK_BYTES
        self._quick = DeepPool(4, stack)
        # On Linux this lowers one thread's priority, and that of the processes that it starts.
        self._slow = DeepPool(2, stack, partial(os.nice, SLOW_NICENESS))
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
                self._answer(ticket, _explain(error))
            else:
                self._core.add(ticket, request, copy(future.result()))
                self._answer(ticket, None)

    def _compile(self, lark: str) -> Future[Cursor]:
        future = self._latest.pop(lark, None)
        if not future or future.cancelled() or _is_transient(future):
            future = Future()
            self._quick.run(len(lark), partial(self._attempt, future, lark, QUICK_SECONDS))
        self._latest[lark] = future
        if len(self._latest) > CACHED_GRAMMARS:
            del self._latest[next(iter(self._latest))]
        return future

    def _attempt(self, future: Future[Cursor], lark: str, seconds: float) -> None:
        """The future stays pending, so that cancelling it can stop the trial."""
        if future.cancelled():
            return
        with suppress(InvalidStateError):
            try:
                cursor = self.grammars.start(lark, seconds, future.cancelled)
            except TimeoutError:
                if seconds < SLOW_SECONDS:
                    self._slow.run(len(lark), partial(self._attempt, future, lark, SLOW_SECONDS))
                else:
                    future.set_exception(refusal(TOO_SLOW))
            except BaseException as error:  # A panic in llguidance is no `Exception`.
                future.set_exception(error)
            else:
                future.set_result(cursor)

    def _notify(self, ticket: int, _: Future[Cursor]) -> None:
        self._compiled.append(ticket)
        self._core.wake()


def _is_transient(future: Future[Cursor]) -> bool:
    return future.done() and isinstance(future.exception(), OSError)


def _explain(error: BaseException) -> RequestError:
    if isinstance(error, OSError):
        return RequestError(f"the constraint could not be compiled: {error}; try again", status=503)
    return error if isinstance(error, RequestError) else refusal(describe(error))
