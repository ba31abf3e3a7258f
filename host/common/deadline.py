"""Runs plugins' code that may never return."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")


class Abandoned(Exception):
    """The function has not returned. A thread cannot be stopped, so it runs on."""


def within(seconds: float, function: Callable[[], T]) -> T:
    """Call `function` on a new thread, and return or raise what it does."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not wait([outcome], min(seconds, threading.TIMEOUT_MAX)).done:
        raise Abandoned
    return outcome.result()
