"""Times the host's and the sampler's shares of a decode step, directly.

Usage: python benchmarks/step_cost.py [--quantization int8] [--model ID]
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import msgspec

from hookspecs import GenerateRequest, SamplingParams
from host.common.model_source import find_model
from host.engine.core import Core
from host.ops import native
from host.plugins.settings import build_settings
from host.runtime import messages
from host.worker import sampler
from in_process import InProcess

PROMPT_TOKENS, STEPS = 128, 40
GREEDY = SamplingParams(temperature=0, max_tokens=1000)
FILTERS: dict[str, dict[str, Any]] = {
    "temperature alone": {},
    "top-k 50": {"top_k": 50},
    "top-p 0.9": {"top_p": 0.9},
    "top-k, top-p and three penalties": {
        "top_k": 50,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.5,
    },
}


class Stopwatch:
    """Adds up the time that a function takes."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.seconds = 0.0
        self._function = function

    def __call__(self, *args: object) -> object:
        began = time.perf_counter()
        result = self._function(*args)
        self.seconds += time.perf_counter() - began
        return result


def measure(
    core: Core, count: int, sampling: SamplingParams, part: Callable[[], float]
) -> tuple[float, float]:
    """Medians of a step's milliseconds, and of the share of them that `part` counts."""
    prompt = random.Random(0).choices(range(1000, 20_000), k=PROMPT_TOKENS)
    for _ in range(count):
        ticket = time.monotonic_ns()
        own = [*prompt[:-1], random.randrange(1000, 20_000)]
        core.add(
            ticket, GenerateRequest(request_id=str(ticket), prompt_token_ids=own, sampling=sampling)
        )
    while core.scheduler.prefills:
        core.step()
    times, shares = [], []
    for _ in range(STEPS):
        before, began = part(), time.perf_counter()
        core.step()
        msgspec.msgpack.encode(messages.Outputs(core.take_outputs()))
        times.append(time.perf_counter() - began)
        shares.append((part() - before) / times[-1])
    core.interrupt()
    return 1e3 * statistics.median(times), statistics.median(shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization")
    settings = build_settings(vars(parser.parse_args()), [])
    engine = InProcess(settings, find_model(settings.config.model))
    core, threads = engine.core, engine.worker.config.threads

    in_kernels = native.NativeOps(native.variants()[0], threads).kernels.seconds
    for count in 1, 2, 4, 8, 16, 32, 33, 64, 128:
        step, share = measure(core, count, GREEDY, in_kernels)
        print(f"{count:3} sequences: {step:6.1f} ms a step, {1 - share:5.1%} outside kernels")
    sampler.sample = watch = Stopwatch(sampler.sample)
    for name, fields in FILTERS.items():
        step, share = measure(
            core, 16, SamplingParams(max_tokens=1000, **fields), lambda: watch.seconds
        )
        print(f" 16 sequences, {name}: {step:.1f} ms a step, {share:.1%} in the sampler")


if __name__ == "__main__":
    main()
