"""Times a scheduling plugin directly: within workload B, and with long queues.

Usage: python benchmarks/policy_cost.py MODEL --plugins NAME [FLAGS OF host serve]
"""

import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from itertools import compress
from types import SimpleNamespace
from typing import Any

from hookspecs import GenerateRequest, SamplingParams
from hookspecs.metrics import Registry
from host.cli.serve import parse_settings
from host.common.model_source import find_model
from host.engine.core import Core
from host.plugins.manager import Plugins
from host.plugins.settings import Settings
from host.worker.step import Chunk, ChunkResult, Pending
from in_process import InProcess


def timed(function: Callable[..., Any], samples: list[float]) -> Callable[..., Any]:
    def call(*arguments: object) -> Any:
        began = time.perf_counter()
        result = function(*arguments)
        samples.append(time.perf_counter() - began)
        return result

    return call


def request(number: int, prompt_tokens: int, max_tokens: int) -> GenerateRequest:
    return GenerateRequest(
        request_id=str(number),
        prompt_token_ids=random.choices(range(100, 250), k=prompt_tokens),
        sampling=SamplingParams(max_tokens=max_tokens, temperature=0),
    )


def main() -> None:
    settings = parse_settings(sys.argv[1:])
    [name] = settings.plugins
    engine = InProcess(Settings(settings.config, {}), find_model(settings.config.model))
    worker = engine.worker

    def start(executor: Any, clock: Callable[[], float]) -> tuple[Core, Any]:
        plugins, metrics = Plugins(settings), Registry("host")
        core = Core(worker.config, worker.layout, executor, clock, metrics)
        context = SimpleNamespace(
            config=settings.config, metrics=metrics, clock=clock, expose={}.setdefault
        )
        plugins.call(name, "host_engine_init", engine=context)
        return core, plugins.call(name, "host_scheduling_policy", engine=context)

    def measure(core: Core, policy: Any, steps: int) -> tuple[list[float], list[float]]:
        plans: list[float] = []
        reports: list[float] = []
        watched: Any = SimpleNamespace(
            plan=timed(policy.plan, plans), observe=timed(policy.observe, reports)
        )
        core.planner.use(watched, name)
        while core.num_active and len(plans) < steps:
            core.step()
        return plans, reports

    core, policy = start(engine.executor, time.monotonic)
    for ticket in range(16):
        core.add(ticket, request(ticket, 128, 128))
    began = time.perf_counter()
    own_seconds = sum(map(sum, measure(core, policy, steps=10**6)))
    part = own_seconds / (time.perf_counter() - began)
    print(f"workload B: the policy takes {part:.2%} of the time")

    now = [0.0]
    prefilled: list[bool] = []

    def pretend(chunks: Sequence[Chunk]) -> Pending:
        now[0] += 0.01 + 0.001 * sum(chunk.end - chunk.start for chunk in chunks)
        prefilled.append(any(chunk.start < chunk.prompt_length for chunk in chunks))
        return lambda: [ChunkResult(7 if chunk.sample else None) for chunk in chunks]

    for waiting in 100, 1000, 10_000:
        core, policy = start(
            SimpleNamespace(launch=pretend, copy=id, transfer=None), lambda: now[0]
        )
        for ticket in range(2 + waiting):
            core.add(ticket, request(ticket, *((8, 4000) if ticket < 2 else (2048, 1))))
        prefilled.clear()
        whole: list[float] = []
        core.planner.next_batch = timed(core.planner.next_batch, whole)
        plans, reports = measure(core, policy, steps=600)
        parts = {"plan": plans, "plan and the host's part": whole, "observe": reports}
        medians = {n: statistics.median(compress(s, prefilled)) for n, s in parts.items()}
        found = ", ".join(f"{part} {1000 * seconds:.2f} ms" for part, seconds in medians.items())
        print(f"{waiting:,} waiting, median step with prefill: {found}")


if __name__ == "__main__":
    main()
