"""Runs workloads on several servers in turn, so that the machine's moods fall on all alike."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing

from host.bench.load import Load
from host.bench.report import Report, Server, summarize
from host.bench.workloads import WORKLOADS, Figure, warm_up
from host.remote import Remote

SILENCE_SECONDS = 600


async def measure(
    urls: Sequence[str],
    workloads: Sequence[str],
    rounds: int,
    seed: int,
    model: str | None,
    api_key: str | None,
) -> Report:
    samples: dict[tuple[str, Figure], list[list[float]]] = defaultdict(lambda: [[] for _ in urls])
    async with AsyncExitStack() as stack:
        remotes = [Remote(url, api_key, SILENCE_SECONDS) for url in urls]
        for remote in remotes:
            stack.push_async_callback(remote.aclose)
        servers = [Server(remote.url, model or await remote.first_model()) for remote in remotes]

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
                    for figure, value in figures.items():
                        samples[name, figure][index].append(value)
                    found = ", ".join(f"{f.name} {v:.3g} {f.unit}" for f, v in figures.items())
                    print(f"round {turn + 1}, {name}, {server.url}: {found}", file=sys.stderr)
    results = [summarize(name, figure, values) for (name, figure), values in samples.items()]
    return Report(seed, rounds, servers, results)
