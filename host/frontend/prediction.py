"""Counts how much of a request's `prediction` its reply holds."""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import cached_property

RUN = 3
"""After a difference, so many equal tokens in a row find the place again."""


class PredictionCount:
    """It depends on the tokens alone, and not on what was drafted, which varies with the load."""

    def __init__(self, prediction: Sequence[int]) -> None:
        self._prediction = prediction
        self._found: set[int] = set()
        self._next = 0
        self._lost: deque[int] = deque(maxlen=RUN)  # The reply's tokens since it differed.

    @property
    def accepted(self) -> int:
        return len(self._found)

    @property
    def rejected(self) -> int:
        return len(self._prediction) - self.accepted

    def push(self, token: int) -> None:
        start, count = self._next, 1
        if self._lost or token not in self._prediction[start : start + 1]:
            self._lost.append(token)
            if not (places := self._places.get(tuple(self._lost))):
                return
            start, count = places[bisect_left(places, start) % len(places)], RUN
            self._lost.clear()
        self._next = start + count
        self._found.update(range(start, self._next))

    @cached_property
    def _places(self) -> dict[tuple[int, ...], list[int]]:
        places = defaultdict(list)
        for at in range(len(self._prediction) - RUN + 1):
            places[tuple(self._prediction[at : at + RUN])].append(at)
        return places
