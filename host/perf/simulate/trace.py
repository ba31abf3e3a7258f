"""Requests with fixed arrival times, from a file or from a seed."""

import io
import random
from operator import attrgetter
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from hookspecs import ConfigError, Count
from host.perf.simulate.files import parse_json, read_text

CONVERSATIONS, MEAN_TURNS, LONGEST_CONVERSATION = 16, 5, 4096


class Arrival(Struct, frozen=True):
    """A line of a trace. The prompts of one session are prefixes of one text."""

    arrival: Annotated[float, Meta(ge=0, le=1e10)]
    """Seconds from any origin. The bound lets Unix time pass, but not its milliseconds."""
    prompt_tokens: Count
    output_tokens: Count
    session_id: str | int | None = None
    priority: int = 0


def read_trace(path: Path, most_tokens: int) -> list[Arrival]:
    trace = []
    for number, line in enumerate(io.StringIO(read_text(path), newline=None), 1):
        try:
            if line.lstrip().startswith("[") or line.strip() == "{":
                raise ValueError("a trace is JSON Lines, with one whole object on each line")
            if line.strip():
                trace.append(one := parse_json(line.rstrip(), Arrival))
                require_fit(one.prompt_tokens + one.output_tokens, most_tokens)
        except (ValueError, ConfigError) as error:
            raise ConfigError(f"{path}, line {number}: {error}") from None
    if not trace:
        raise ConfigError(f"{path} holds no requests")
    return sorted(trace, key=attrgetter("arrival"))


def require_fit(tokens: int, most_tokens: int) -> None:
    if tokens > most_tokens:
        raise ConfigError(f"a request of {tokens} tokens exceeds --kv-cache-tokens {most_tokens}")


def mixed_trace(requests: int, rate: float, seed: int) -> list[Arrival]:
    """Poisson arrivals: 70% turns of conversations, 25% short prompts and 5% long ones."""
    chance = random.Random(seed)
    # For each conversation: its session, and its tokens so far.
    conversations: dict[int, tuple[int, int]] = {}
    trace, now = [], 0.0
    for number in range(requests):
        now += chance.expovariate(rate)
        kind, fresh, reply = chance.random(), chance.randint(16, 256), chance.randint(8, 120)
        if kind < 0.7:
            seat = chance.randrange(CONVERSATIONS)
            session, history = conversations.pop(seat, (number, 0))
            trace.append(Arrival(now, history + fresh, reply, session))
            if history < LONGEST_CONVERSATION and chance.randrange(MEAN_TURNS):
                conversations[seat] = session, history + fresh + reply
        else:
            trace.append(Arrival(now, fresh if kind < 0.95 else chance.randint(1024, 4096), reply))
    return trace
