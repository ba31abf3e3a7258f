"""Runs the functions that plugins expose on a worker."""

import logging
from collections.abc import Callable
from typing import Any

import msgspec

from hookspecs import RequestError
from host.deadline import Abandoned, within
from host.validation import describe, sendable, simplify
from host.worker.orders import Invoke, Outcome
from host.worker.weights import Update, applied

logger = logging.getLogger(__name__)


class Calls:
    def __init__(self) -> None:
        self.exposed: dict[str, Callable[..., object]] = {}
        self.updates: list[Update] = []  # What the last call applied.

    def invoke(self, order: Invoke) -> Outcome:
        updates: list[Update] = []

        def call() -> Any:
            applied.set(updates)  # Its own list, so that it can load nothing once it is abandoned.
            value = self.exposed[order.name](**order.arguments)
            return msgspec.msgpack.decode(msgspec.msgpack.encode(value, enc_hook=simplify))

        try:
            value = within(order.timeout, call)
        except Abandoned:
            return Outcome(error=f"it timed out after {order.timeout:g} s", status=504)
        except RequestError as error:
            return Outcome(error=sendable(str(error)), status=error.status)
        except (Exception, SystemExit) as error:
            logger.exception("The call of %s failed", order.name)
            return Outcome(error=sendable(describe(error)), status=500)
        self.updates = updates
        return Outcome(value, loads=sorted({name for one in updates for name in one.staged}))
