"""The standard workloads, and the metrics of each."""

import statistics
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from host.common.http_client import RemoteError
from host.perf.bench import texts
from host.perf.bench.limits import Limits
from host.perf.bench.load import Load, Stream

SHORT, LONG, LONGEST = 128, 2048, 8000
AGENTS, TURNS, CONTEXT, TOOL_RESULT, TRAFFIC = 3, 3, 750, 40, 4096


@dataclass(frozen=True)
class Figure:
    name: str
    unit: str

    @property
    def higher_is_better(self) -> bool:
        return self.unit != "s"


OUTPUT = Figure("output", "tokens/s")
DECODE = Figure("after the first token", "tokens/s")
FIRST_TOKEN = Figure("first token", "s")
LATER_FIRST_TOKEN = Figure("later first token", "s")


@dataclass(frozen=True)
class Workload:
    summary: str
    run: Callable[[Load], Awaitable[dict[Figure, float]]]
    best: Callable[[Limits], dict[Figure, float]] = lambda _: {}
    """The metrics that have a roofline limit."""


async def warm_up(load: Load) -> None:
    await load.finish(load.start(32, 8))


async def throughput(clients: int, prompt: int, reply: int, load: Load) -> dict[Figure, float]:
    streams = [load.start(prompt, reply) for _ in range(clients)]
    await load.finish(*streams)
    seconds = max(stream.arrivals[-1] for stream in streams) - streams[0].sent
    return {OUTPUT: sum(s.output_tokens for s in streams) / seconds}


async def long_prompt(tokens: int, load: Load) -> dict[Figure, float]:
    stream = load.start(tokens, 1)
    await load.finish(stream)
    return {FIRST_TOKEN: stream.first_token_seconds}


def _decode_rate(streams: Sequence[Stream]) -> float:
    if not (seconds := sum(one.arrivals[-1] - one.arrivals[0] for one in streams)):
        raise RemoteError(
            "every reply came in one piece; use a chat model on a server that streams"
        )
    return sum(one.output_tokens - 1 for one in streams) / seconds


async def long_context(load: Load) -> dict[Figure, float]:
    stream = load.start(LONGEST, 33)
    await load.finish(stream)
    return {FIRST_TOKEN: stream.first_token_seconds, DECODE: _decode_rate([stream])}


async def real_text(prompts: Sequence[str], reply: int, load: Load) -> dict[Figure, float]:
    for prompt in prompts:
        await load.finish(load.chat(prompt, reply))
    tokens = sum(stream.output_tokens for stream in load.streams)
    seconds = sum(stream.arrivals[-1] - stream.sent for stream in load.streams)
    return {OUTPUT: tokens / seconds, DECODE: _decode_rate(load.streams)}


async def _two_long_prompts(load: Load) -> list[Stream]:
    prompts = [load.start(LONG, 1) for _ in range(2)]
    await load.finish(*prompts)
    return prompts


async def interference(load: Load) -> dict[Figure, float]:
    running = [load.start(SHORT, LONG) for _ in range(4)]
    await load.advance(running, 8)
    prompts = await _two_long_prompts(load)
    # Wait for the next tokens, so that the stall that the prompts caused is measured.
    await load.advance(running, 2)
    began, seconds = prompts[0].sent, max(stream.first_token_seconds for stream in prompts)
    gaps = [b - a for stream in running for a, b in pairwise(stream.arrivals) if b > began]
    meanwhile = sum(began < at <= began + seconds for stream in running for at in stream.arrivals)
    return {
        Figure("worst gap", "s"): max(gaps),
        LATER_FIRST_TOKEN: seconds,
        Figure("streams meanwhile", "tokens/s"): meanwhile / seconds,
    }


async def no_interference(load: Load) -> dict[Figure, float]:
    return {LATER_FIRST_TOKEN: max(s.first_token_seconds for s in await _two_long_prompts(load))}


async def latecomer(load: Load) -> dict[Figure, float]:
    prompts = [load.start(LONG, 1) for _ in range(4)]
    await load.sleep(0.25)
    short = load.start(SHORT, 1)
    await load.finish(short, *prompts)
    waits = [stream.first_token_seconds for stream in prompts]
    return {
        Figure("short first token", "s"): short.first_token_seconds,
        Figure("median long first token", "s"): statistics.median(waits),
        Figure("last long first token", "s"): max(waits),
    }


async def agents(load: Load) -> dict[Figure, float]:
    """Conversations with and without session ids take turns, under the same other traffic."""
    names = [f"agent {load.tokens(2)}" if number % 2 else None for number in range(2 * AGENTS)]
    histories = [load.tokens(CONTEXT) for _ in names]
    waits: dict[bool, list[float]] = {True: [], False: []}
    for turn in range(TURNS):
        for _ in range(TRAFFIC // (4 * SHORT) if turn else 0):
            await load.finish(*(load.start(SHORT, 1) for _ in range(4)))
        for name, history in zip(names, histories, strict=True):
            seen = len(history) if turn else 0
            history += load.tokens(TOOL_RESULT)
            session = {"session_id": name, "session_final": turn == TURNS - 1} if name else {}
            await load.finish(stream := load.send(history, 8, seen, **session))
            if not name and stream.cached_tokens > SHORT:
                raise RemoteError(
                    f"{TRAFFIC} tokens of other traffic did not turn the cache over; "
                    f"serve with --kv-cache-tokens {TRAFFIC}"
                )
            if turn:
                waits[bool(name)].append(stream.first_token_seconds)
    named, anonymous = statistics.mean(waits[True]), statistics.mean(waits[False])
    return {
        Figure("later turns' first token, with ids", "s"): named,
        Figure("later turns' first token, without", "s"): anonymous,
        Figure("sooner with ids", "times"): anonymous / named,
    }


def _clients(summary: str, count: int, prompt: int = SHORT, reply: int = SHORT) -> Workload:
    def best(limits: Limits) -> dict[Figure, float]:
        decodes = sum(limits.decode(count, prompt + token) for token in range(1, reply))
        return {OUTPUT: count * reply / (limits.prefill(prompt, count) + decodes)}

    return Workload(summary, partial(throughput, count, prompt, reply), best)


def _one_prompt(tokens: int) -> Workload:
    summary, run = f"one prompt of {tokens:,} tokens", partial(long_prompt, tokens)
    return Workload(summary, run, lambda limits: {FIRST_TOKEN: limits.prefill(tokens)})


def _at_depth(limits: Limits) -> dict[Figure, float]:
    return {FIRST_TOKEN: limits.prefill(LONGEST), DECODE: 1 / limits.decode(1, LONGEST)}


def _both_prefills(limits: Limits) -> dict[Figure, float]:
    return {LATER_FIRST_TOKEN: limits.prefill(LONG, 2)}


WORKLOADS = {
    "A": _clients("1 client, 128 tokens in and 128 out", 1),
    "B": _clients("16 such clients at once", 16),
    "C": _one_prompt(LONG),
    "D": Workload(
        "4 running streams, then two prompts of 2,048 tokens", interference, _both_prefills
    ),
    "D0": Workload("those two prompts with no streams running", no_interference, _both_prefills),
    "E": Workload("four prompts of 2,048 tokens, and one of 128 just after", latecomer),
    "F": Workload("agents with and without session ids; needs a cache of 4,096 tokens", agents),
    "G": _clients("128 clients like A's at once", 128),
    "H": _one_prompt(LONGEST),
    "LA": _clients("for larger models: 1 client, 32 tokens in and 64 out", 1, 32, 64),
    "LB": _clients("for larger models: 16 clients, 32 tokens in and 48 out", 16, 32, 48),
    "LC": _one_prompt(1024),
    "LH": Workload("one prompt of 8,000 tokens, and 32 decode steps", long_context, _at_depth),
    "SE": Workload("1 client edits code, then a letter", partial(real_text, texts.EDITING, 256)),
    "SP": Workload("1 client asks about two passages", partial(real_text, texts.PASSAGES, 128)),
    "SC": Workload("1 client asks two open questions", partial(real_text, texts.CHAT, 96)),
}
DEFAULT_WORKLOADS = "A,B,C,D"
