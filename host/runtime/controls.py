"""Answers the API process's calls: the host's own, and those that plugins expose."""

import logging
from collections.abc import Callable
from functools import partial

from hookspecs import PauseMode, RequestError
from hookspecs.validation import describe
from host.engine.core import Core
from host.plugins.errors import FAULTS, find_exposed
from host.runtime import messages
from host.runtime.executor import Executor
from host.runtime.heartbeat import Heartbeat
from host.runtime.pause import Pauser
from host.worker.orders import Invoke

logger = logging.getLogger(__name__)

Send = Callable[[messages.FromEngine], None]


class Controls:
    def __init__(self, core: Core, executor: Executor, send: Send, heartbeat: Heartbeat) -> None:
        self.pauser = pauser = Pauser(core)
        self.exposed: dict[str, Callable[..., object]] = {
            "reset_prefix_cache": core.cache.forget_prefixes,
            "end_session": core.end_session,
            "resume": pauser.resume,
            "is_paused": lambda: pauser.mode is not None,
        }
        self._core = core
        self._executor = executor
        self._send = send
        self._heartbeat = heartbeat

    def call(self, ticket: int, name: str, arguments: dict[str, object]) -> None:
        try:
            self._answer(
                ticket, lambda: find_exposed(self.exposed, name, "the engine")(**arguments)
            )
        except FAULTS as error:
            logger.exception("The call of %s failed", name)
            self._send(messages.Refusal(ticket, f"{name}: {describe(error)}", None, 500))

    def pause(self, ticket: int, mode: PauseMode) -> None:
        def confirm() -> None:
            if self.pauser.mode is None:
                raise RequestError("the server was resumed before it had paused", status=409)
            if mode != "keep":
                self.pauser.require_nothing_kept()

        self.pauser.pause(mode, partial(self._answer, ticket, confirm))

    def call_workers(self, ticket: int, order: Invoke, drain: bool) -> None:
        def answer() -> None:
            with self._heartbeat.excused(order.timeout):
                self._answer(ticket, partial(self._invoke, order, drain))

        if drain:
            self.pauser.when_drained(ticket, answer)
        else:
            answer()

    def _answer(self, ticket: int, work: Callable[[], object]) -> None:
        """Any other error stops the engine, unless the caller catches it."""
        try:
            self._send(messages.Reply(ticket, work()))
        except RequestError as error:
            self._send(messages.Refusal.of(ticket, error))

    def _invoke(self, order: Invoke, drained: bool) -> list[object]:
        if drained:
            self.pauser.require_nothing_kept()
        try:
            first, *_ = outcomes = self._executor.invoke(order)
            if first.loads:
                self.pauser.require_nothing_kept()
        except RequestError:
            self._executor.settle(load=False)
            raise
        if first.loads:
            self._core.interrupt()
            self._core.cache.forget_prefixes()
        if first.loads or first.variants:
            self._executor.settle(load=True)
        if first.variants:
            self._send(messages.Variants([*self._executor.variants]))
        return [outcome.value for outcome in outcomes]
