"""Decides between prefill and decode, and adapts the share under `auto`."""

import math
from collections.abc import Iterable

from hookspecs import RequestView

START, LOWEST, HIGHEST = 0.4, 0.2, 0.8
DEAD_BAND = 0.1
SWING = 0.4
LARGEST_MOVE = 0.1
"""In one half-life."""
AVERAGE_WEIGHT = 0.2
CATCH_UP_STEPS = 16
"""Prefill makes up for small chunks later, by at most the time of so many decode steps."""
CEILING_MEMORY, CEILING_STEPS = 0.95, 8


class Turns:
    """Each class has a virtual clock, which runs at its time divided by its share."""

    def __init__(self) -> None:
        self._lead = 0.0  # Of prefill's clock over decode's.

    @property
    def prefill_is_next(self) -> bool:
        return self._lead < 0

    def charge(self, share: float, prefill_seconds: float, decode_seconds: float) -> None:
        prefill, decode = prefill_seconds / share, decode_seconds / (1 - share)
        self._lead += prefill - decode
        # A class that ran only because the other could not must not pile up a debt.
        if prefill:
            self._lead = min(self._lead, prefill)
        if decode:
            self._lead = max(self._lead, -decode * (CATCH_UP_STEPS if prefill else 1))

    def reset(self) -> None:
        self._lead = 0.0


class Ceiling:
    """The most that the ITL target leaves to prefill: its share of recent steps that were full."""

    def __init__(self) -> None:
        self._steps = 0
        self._prefill = self._total = 0.0

    @property
    def share(self) -> float | None:
        return self._prefill / self._total if self._steps >= CEILING_STEPS else None

    def add(self, prefill_seconds: float, decode_seconds: float) -> None:
        self._steps += 1
        self._prefill = CEILING_MEMORY * self._prefill + prefill_seconds
        self._total = CEILING_MEMORY * self._total + prefill_seconds + decode_seconds


class Pressure:
    """How far each class is behind what it would get alone. 1 is not at all."""

    def __init__(self) -> None:
        self._seconds_a_token: float | None = None
        self._last_decode: tuple[float, float] | None = None  # When it ended, and its length.

    @property
    def measured(self) -> bool:
        return self._seconds_a_token is not None and self._last_decode is not None

    def decoded(self, now: float, seconds: float) -> None:
        self._last_decode = now, seconds

    def prefilled(self, tokens: int, seconds: float) -> None:
        rate = seconds / tokens
        before = self._seconds_a_token or rate
        self._seconds_a_token = before + AVERAGE_WEIGHT * (rate - before)

    def on_decode(self, now: float) -> float:
        if self._last_decode is None:
            return 1.0
        ended, seconds = self._last_decode
        return max(1.0, (now - ended) / seconds)

    def on_prefill(self, now: float, prefills: Iterable[RequestView]) -> float:
        if self._seconds_a_token is None:
            return 1.0
        # A request can be read from another thread just as its last token is computed.
        waits = [(now - r.arrival_time) / (r.remaining_tokens or 1) for r in prefills]
        return 1 + max(waits, default=0) / self._seconds_a_token


def steer(share: float, pressure_ratio: float, seconds: float, half_life: float) -> float:
    """The share after `seconds` at this ratio of prefill's pressure to decode's."""
    if abs(pressure_ratio - 1) <= DEAD_BAND:
        return share
    target = min(max(START + SWING * math.tanh(math.log(pressure_ratio)), LOWEST), HIGHEST)
    move = (target - share) * (1 - 0.5 ** (seconds / half_life))
    return share + math.copysign(min(abs(move), LARGEST_MOVE * seconds / half_life), move)
