"""Chooses which prompts get a step's prefill tokens. A lane is one concurrent prefill."""

import heapq
import math
from collections.abc import Iterable, Sequence
from itertools import islice
from operator import attrgetter

from hookspecs import RequestView, SchedulerView

PRIORITY = attrgetter("request.priority")
REMAINING = attrgetter("remaining_tokens")
LOOKAHEAD = 128
"""Prompts at the head of the queue that a search reads, so that no step pays for a long queue."""
SPARE = 8
"""Waiting prompts that are ranked beyond the lanes, for the tokens that short ones leave over."""


class Lanes:
    def __init__(self, count: int, refill_target: int) -> None:
        """While fewer streams run than `refill_target`, the prompt nearest its end goes first."""
        self.count = count
        self._refill_target = refill_target
        self._last_served: dict[str, int] = {}

    def served(self, step_id: int, request_ids: Iterable[str]) -> None:
        if self.count > 1:
            self._last_served |= dict.fromkeys(request_ids, step_id)

    def rank(self, view: SchedulerView) -> list[RequestView]:
        """All begun prompts and the first few waiting ones, best first. The host adds the rest.

        One lane takes them as they arrived. More lanes take the least recently served first.
        """
        waiting = islice((r for r in view.prefills if not r.running), self.count + SPARE)
        if self.count == 1:
            return sorted(
                [*view.begun, *waiting], key=attrgetter("request.priority", "arrival_time")
            )

        turns = {r: self._last_served.get(r.request.request_id, -1) for r in view.begun}
        self._last_served = {r.request.request_id: turn for r, turn in turns.items()}
        begun = sorted(turns, key=lambda r: (PRIORITY(r), turns[r]))
        # Without a slot, a waiting prompt can start only by its priority, so it ranks after equals.
        queues = (waiting, begun) if view.free_sequence_slots else (begun, waiting)
        order = list(heapq.merge(*queues, key=PRIORITY))
        if len(view.decoding) < self._refill_target:
            candidates = within_reach(view) if view.free_sequence_slots else order
            urgency = PRIORITY(order[0])
            nearest = min((r for r in candidates if PRIORITY(r) == urgency), key=REMAINING)
            order = [nearest, *(r for r in order if r is not nearest)]
        return order


def within_reach(view: SchedulerView) -> list[RequestView]:
    return [*view.prefills[:LOOKAHEAD], *view.begun]


def even_split(budget: int, requests: Sequence[RequestView]) -> int | None:
    """The chunk size that splits `budget` evenly, less what short prompts leave over.

    None if all of them fit whole.
    """
    needs = sorted(map(REMAINING, requests))
    for index, need in enumerate(needs):
        if need > (level := math.ceil(budget / (len(needs) - index))):
            return max(level, 1)
        budget -= need
    return None
