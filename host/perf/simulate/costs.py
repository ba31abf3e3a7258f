"""How long a step takes."""

import random
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from hookspecs import ConfigError
from host.perf.simulate.files import parse_json, read_text

Seconds = Annotated[float, Meta(ge=0, le=3600)]
Span = tuple[int, int]
"""The positions at which a request's part of a step starts and ends."""
Terms = tuple[float, float, float, float, float]


def terms(spans: Iterable[Span]) -> Terms:
    """A step's count of each term that `Costs` prices, in the order of its fields."""
    sequences = context = tokens = pairs = 0
    for start, end in spans:
        sequences += 1
        context += end
        if end - start > 1:
            tokens += end - start - 1
            pairs += (end - start - 1) * (start + end) // 2
    return 1, sequences, context, tokens, pairs


class Costs(Struct, frozen=True):
    """Each request in a step pays as one decode does. A chunk of a prompt adds its other tokens."""

    step: Seconds
    sequence: Seconds
    context_token: Seconds
    prefill_token: Seconds
    prefill_pair: Seconds
    """For each of those tokens and each position that it attends to."""
    jitter: Seconds = 0.0
    """The variance of a step's length over its mean, so that long steps even out."""
    source: str = ""

    def __post_init__(self) -> None:
        if not self.step + self.sequence:
            raise ValueError("step or sequence must be above 0")

    def mean_seconds(self, spans: Iterable[Span]) -> float:
        _, sequences, context, tokens, pairs = terms(spans)
        decode = self.step + self.sequence * sequences + self.context_token * context
        return decode + self.prefill_token * tokens + self.prefill_pair * pairs

    def draw_seconds(self, spans: Iterable[Span], chance: random.Random) -> float:
        mean = self.mean_seconds(spans)
        if self.jitter <= mean * sys.float_info.epsilon:
            return mean
        # Under a jitter far above the mean, a draw can round to 0, and time would stand still.
        return chance.gammavariate(mean / self.jitter, self.jitter) or mean


EXAMPLE = Costs(
    step=0.015,
    sequence=0.002,
    context_token=2e-6,
    prefill_token=0.002,
    prefill_pair=1e-6,
    jitter=0.0002,
    source="an example, like a small model on two cores; fit your own with --fit",
)


def read_costs(path: Path) -> Costs:
    try:
        costs = parse_json(read_text(path), Costs)
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
    return msgspec.structs.replace(costs, source=costs.source or str(path))
