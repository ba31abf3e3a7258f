"""Runs the functions that plugins expose on a worker."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec
import torch

from hookspecs import RequestError
from hookspecs.validation import describe
from host.common.deadline import Abandoned, within
from host.common.validation import require_shallow, sendable, simplify
from host.ops.device import CPU
from host.plugins.errors import find_exposed
from host.worker.assembly import Assembly
from host.worker.orders import Invoke, Outcome
from host.worker.weights import Update, Weights, require_tied

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Calls:
    def __init__(self) -> None:
        self.device = CPU
        self.exposed: dict[str, Callable[..., object]] = {}
        self.updates: list[Update] = []  # What the last call applied.

    def on_device(self, function: Callable[[], T]) -> T:
        """For a new thread, whose current GPU is the first."""
        if self.device != CPU:
            with suppress(RuntimeError):  # A GPU that has failed must not cost a clean-up.
                torch.cuda.set_device(self.device)
        return function()

    def invoke(self, order: Invoke, weights: Weights, assembly: Assembly) -> Outcome:
        updates: list[Update] = []

        def call() -> Outcome:
            try:
                with weights.collecting(updates, assemble):
                    function = find_exposed(self.exposed, order.name, "the workers")
                    value = function(**order.arguments)
                value = msgspec.msgpack.decode(msgspec.msgpack.encode(value, enc_hook=simplify))
                require_shallow("the result", value)
                require_tied(updates)
            except RequestError as error:
                return Outcome(error=sendable(str(error)), status=error.status)
            except BaseException as error:
                logger.exception("The call of %s failed", order.name)
                return Outcome(error=sendable(describe(error)), status=500)
            loads = sorted({name for one in updates for name in one.staged})
            variants = {n: v and v.digest for one in updates for n, v in one.variants.items()}
            return Outcome(value, loads=loads, variants=variants)

        with assembly.call() as assemble:
            try:
                outcome = within(order.timeout, partial(self.on_device, call))
            except Abandoned:
                return Outcome(error=f"it timed out after {order.timeout:g} s", status=504)
        self.updates = updates if outcome.error is None else []
        return outcome
