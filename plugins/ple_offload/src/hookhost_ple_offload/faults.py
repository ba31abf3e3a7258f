"""Fault injection. With no fault, `inject` returns the very function that it was given."""

import itertools
import os
import re
import signal
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

PHASES = ("config", "load", "attach", "gather", "shutdown", "monitor")
"""All but the last are the table process's. The monitor is a worker's thread, and only raises."""
KINDS = ("raise", "stall", "kill", "garble")


class Fault(NamedTuple):
    phase: str
    kind: str
    ordinal: int
    """Which time the phase is reached, from 1."""
    rank: int | None

    @classmethod
    def parse(cls, text: str | None) -> "Fault | None":
        if text is None:
            return None
        pattern = rf"({'|'.join(PHASES)}):({'|'.join(KINDS)})(?::([1-9]\d*)(?::(\d+))?)?"
        found = re.fullmatch(pattern, text)
        if not found or (found[1] == "monitor" and found[2] != "raise"):
            raise ValueError(
                f"--ple-fault {text!r} is not PHASE:KIND[:ORDINAL[:RANK]], with a phase of "
                f"{', '.join(PHASES)} and a kind of {', '.join(KINDS)}; the monitor can only raise"
            )
        return cls(found[1], found[2], int(found[3] or 1), int(found[4]) if found[4] else None)


def inject(fault: Fault | None, phase: str, rank: int | None, function: F) -> F:
    """A garbled call returns text in place of its result."""
    if not fault or fault.phase != phase or (None not in (fault.rank, rank) and fault.rank != rank):
        return function
    calls = itertools.count(1)

    def faulty(*arguments: object) -> object:
        if next(calls) != fault.ordinal:
            return function(*arguments)
        if fault.kind == "raise":
            raise RuntimeError("an injected fault")
        if fault.kind != "garble":
            os.kill(os.getpid(), signal.SIGKILL if fault.kind == "kill" else signal.SIGSTOP)
            threading.Event().wait()
        return "nonsense"

    return cast(F, faulty)
