"""Times single steps of a running server from outside, and fits `Costs` to them.

While a stream runs, the time between two of its tokens is the length of one step. The prefix cache
lets a probe put a chunk of any size at any depth.
"""

import secrets
import statistics
from collections.abc import Callable, Sequence
from contextlib import aclosing
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hookspecs import ConfigError
from hookspecs.ops import BLOCK_TOKENS
from host.common.http_client import Remote
from host.perf.bench.load import Load, Stream
from host.perf.bench.rounds import SILENCE_SECONDS
from host.perf.bench.workloads import LONG, warm_up
from host.perf.simulate.costs import Costs, Span, terms

WITNESSES = 4
SMALL_CHUNKS, LARGE_CHUNK = (4, 8, 16, 32), 256
DECODE_STEPS = 24


class Sample(NamedTuple):
    spans: list[Span]
    seconds: list[float]
    """Of steps that each computed about those spans."""


async def fit_server(url: str, api_key: str | None, token_budget: int) -> Costs:
    async with aclosing(Remote(url, api_key, SILENCE_SECONDS)) as remote:
        model = await remote.first_model()
        # New prompts each time, or a second fit would find the first one's in the cache.
        samples = await take_samples(lambda: Load(remote, model, secrets.token_hex()), token_budget)
    return fit(samples, model)


async def take_samples(new_load: Callable[[], Load], token_budget: int) -> list[Sample]:
    stride = min(LARGE_CHUNK, token_budget - WITNESSES) // BLOCK_TOKENS * BLOCK_TOKENS
    if stride < 1:
        raise ConfigError(f"--fit needs a token budget of {BLOCK_TOKENS + WITNESSES} or more")
    async with aclosing(new_load()) as load:
        await warm_up(load)
        text = load.tokens(LONG)
    samples = []
    for depth in range(0, LONG, stride):
        async with aclosing(new_load()) as load:
            prompts = [text[:depth] + load.tokens(count) for count in SMALL_CHUNKS]
            prompts.append(text[: depth + stride])  # It puts the next depth into the cache.
            samples += await _time_prefills(load, prompts, depth)
    for count, depth in (1, 0), (4, 0), (16, 0), (1, LONG), (8, LONG):
        async with aclosing(new_load()) as load:
            samples.append(await _time_decodes(load, text[:depth], count))
    return samples


async def _time_prefills(load: Load, prompts: list[list[int]], depth: int) -> list[Sample]:
    witnesses = [load.start(2, LONG) for _ in range(WITNESSES)]
    await load.advance(witnesses, 2)
    samples = []
    for prompt in prompts:
        await load.finish(probe := load.send(prompt, 1, seen=depth))
        if probe.cached_tokens < depth:
            raise ConfigError("--fit needs a server with a prefix cache of 4,096 tokens or more")
        await load.advance(witnesses, 1)
        # The step that gave the probe its token also gave one to each running stream.
        arrivals, moment = witnesses[0].arrivals, probe.arrivals[0]
        step = min(range(1, len(arrivals)), key=lambda n: abs(arrivals[n] - moment))
        spans = [(probe.cached_tokens, len(prompt)), *(_decode(w, step) for w in witnesses)]
        samples.append(Sample(spans, [arrivals[step] - arrivals[step - 1]]))
    return samples


async def _time_decodes(load: Load, prefix: list[int], count: int) -> Sample:
    streams = [load.send(prefix + load.tokens(2), LONG // 2, len(prefix)) for _ in range(count)]
    await load.advance(streams, 4)
    await load.advance(streams, DECODE_STEPS)
    steps = pairwise(streams[0].arrivals[-DECODE_STEPS - 1 :])
    spans = [_decode(stream, len(stream.arrivals) - DECODE_STEPS // 2) for stream in streams]
    return Sample(spans, [end - start for start, end in steps])


def _decode(stream: Stream, step: int) -> Span:
    return stream.prompt_tokens + step - 1, stream.prompt_tokens + step


def fit(samples: Sequence[Sample], model: str) -> Costs:
    """Least squares of the relative error."""
    counts = np.array([terms(sample.spans) for sample in samples], dtype=float)
    measured = np.array([statistics.fmean(sample.seconds) for sample in samples])
    trust = np.array([len(sample.seconds) ** 0.25 for sample in samples])
    expected = np.maximum(measured, np.median(measured) / 10)  # Tokens can arrive together.
    # An error relative to the measurements would favour the steps that happened to be fast.
    for _ in range(4):
        scale = trust / expected
        prices = _least_squares(counts * scale[:, None], measured * scale)
        expected = counts @ prices
    # Measured around the formula, not each sample's mean, since a machine's speed drifts.
    jitter = statistics.fmean(
        (seconds - mean) ** 2 / mean
        for sample, mean in zip(samples, expected, strict=True)
        for seconds in sample.seconds
    )
    error = np.median(abs(measured / expected - 1))
    step, sequence, context, token, pair = (float(f"{price:.4g}") for price in prices)
    source = f"fitted to {model}, with a median error of {error:.0%}"
    return Costs(step, sequence, context, token, pair, float(f"{jitter:.4g}"), source)


def _least_squares(rows: NDArray[np.float64], goal: NDArray[np.float64]) -> NDArray[np.float64]:
    """Non-negative least squares. There are few terms, so every subset of them is tried."""
    width, candidates = rows.shape[1], []
    for size in range(1, width + 1):
        for chosen in map(list, combinations(range(width), size)):
            prices = np.zeros(width)
            prices[chosen] = np.linalg.lstsq(rows[:, chosen], goal, rcond=None)[0]
            if prices.min() >= 0 and prices[:2].any():
                candidates.append(prices)
    return min(candidates, key=lambda prices: float(np.linalg.norm(rows @ prices - goal)))
