"""Runs workloads on several servers in turn, so that timing noise affects each equally."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing

from host.common.http_client import Remote
from host.perf.bench.limits import Limits
from host.perf.bench.load import Load, Traces
from host.perf.bench.report import Report, Server, summarize
from host.perf.bench.workloads import WORKLOADS, Figure, warm_up

SILENCE_SECONDS = 3600


async def measure(
    targets: Sequence[str],
    workloads: Sequence[str],
    rounds: int,
    seed: int,
    model: str | None,
    api_key: str | None,
    limits: Limits | None = None,
) -> tuple[Report, Traces]:
    """A target is a URL, or NAME=URL. The traces are the last round's."""
    names, urls = zip(*(target.rpartition("=")[::2] for target in targets), strict=True)
    traces: Traces = defaultdict(dict)
    samples: dict[tuple[str, Figure], list[list[float]]] = defaultdict(lambda: [[] for _ in urls])
    async with AsyncExitStack() as stack:
        remotes = [Remote(url, api_key, SILENCE_SECONDS) for url in urls]
        for remote in remotes:
            stack.push_async_callback(remote.aclose)
        servers = [
            Server(name or remote.url, remote.url, model or await remote.first_model())
            for name, remote in zip(names, remotes, strict=True)
        ]

        for turn in range(rounds):
            for name in workloads:
                for index in range(len(urls))[:: -1 if turn % 2 else 1]:
                    remote, server = remotes[index], servers[index]
                    prompts = f"{seed} {turn} {name} {index}"
                    # This also waits for the server to let go of an earlier workload's streams.
                    async with aclosing(Load(remote, server.model, f"{prompts} warm")) as load:
                        await warm_up(load)
                    async with aclosing(Load(remote, server.model, prompts)) as load:
                        figures = await WORKLOADS[name].run(load)
                    traces[name][index] = load.streams
                    for figure, value in figures.items():
                        samples[name, figure][index].append(value)
                    found = ", ".join(f"{f.name} {v:.3g} {f.unit}" for f, v in figures.items())
                    print(f"round {turn + 1}, {name}, {server.name}: {found}", file=sys.stderr)
    results = [
        summarize(
            name, figure, values, WORKLOADS[name].best(limits).get(figure) if limits else None
        )
        for (name, figure), values in samples.items()
    ]
    return Report(seed, rounds, servers, results, limits.machine if limits else None), traces
