"""Drives a simulation with a trace, or with one of `host bench`'s workloads."""

import asyncio
import random
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from host.perf.bench.load import Load, Stream
from host.perf.bench.workloads import Figure, Workload
from host.perf.simulate.engine import Simulation
from host.perf.simulate.trace import Arrival

Figures = dict[Figure, float]
Driver = Callable[[Simulation], Figures]
PERCENTILES = {"median": 50, "99th percentile": 99, "worst": 100}


class VirtualLoad(Load):
    """The benchmark's own client. Whenever it would wait for the server, it runs a step."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._first_ticket = len(simulation.streams)
        self._server = "the simulated server"
        self._random = random.Random(self._first_ticket)
        self._now = simulation.now

    def send(self, prompt: list[int], max_tokens: int, seen: int = 0, **fields: object) -> Stream:
        return self._simulation.send(self._now, list(prompt), max_tokens, **fields)

    async def sleep(self, seconds: float) -> None:
        self._now += seconds
        self._simulation.run_until(self._now)

    async def aclose(self) -> None:
        for ticket in range(self._first_ticket, len(self._simulation.streams)):
            self._simulation.core.abort(ticket)

    async def _change(self) -> None:
        self._simulation.step()
        self._now = self._simulation.now


def run_workload(workload: Workload, simulation: Simulation) -> Figures:
    async def run() -> Figures:
        return await workload.run(VirtualLoad(simulation))

    return asyncio.run(run())


def run_trace(trace: Sequence[Arrival], simulation: Simulation) -> Figures:
    texts: dict[str | None, int] = {}  # A text is one token, over and over.
    for number, one in enumerate(trace):
        session = None if one.session_id in (None, "") else str(one.session_id)
        token = texts.setdefault(session, number) if session else number
        simulation.run_until(sent := one.arrival - trace[0].arrival)
        prompt = [token] * one.prompt_tokens
        simulation.send(sent, prompt, one.output_tokens, session_id=session, priority=one.priority)
    while simulation.core.num_active:
        simulation.step()

    streams = simulation.streams
    figures = {
        Figure(f"{what}, {name}", "s"): float(value)
        for what, seconds in (("first token", first_tokens(streams)), ("gap", gaps(streams)))
        if seconds
        for name, value in zip(
            PERCENTILES, np.percentile(seconds, [*PERCENTILES.values()]), strict=True
        )
    }
    cached = sum(s.cached_tokens for s in streams) / sum(s.prompt_tokens for s in streams)
    return figures | {
        Figure("output", "tokens/s"): sum(s.output_tokens for s in streams) / simulation.now,
        Figure("prompt tokens from the cache", "%"): 100 * cached,
        Figure("preemptions", ""): simulation.metrics.value("num_preemptions_total"),
    }


def first_tokens(streams: Sequence[Stream]) -> list[float]:
    return [stream.first_token_seconds for stream in streams if stream.arrivals]


def gaps(streams: Sequence[Stream]) -> list[float]:
    return [later - earlier for stream in streams for earlier, later in pairwise(stream.arrivals)]
