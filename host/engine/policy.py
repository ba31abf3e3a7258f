"""Asks a scheduling policy for each step's plan, and falls back if the policy fails."""

import heapq
import logging
from collections import abc
from itertools import chain, filterfalse, islice
from operator import attrgetter
from typing import Any

from hookspecs import Metrics, RequestView, SchedulerView, SchedulingPolicy, StepPlan, StepReport
from host.engine.scheduler import Batch, Scheduler
from host.engine.sequence import Sequence
from host.plugins.errors import FAULTS

logger = logging.getLogger(__name__)

DEFAULT_PLAN = StepPlan()
VIEW = attrgetter("view")
PRIORITY = attrgetter("request.priority")


class DefaultPolicy:
    """Run every decode, and fill the rest of the budget with prompts in order of arrival."""

    def plan(self, view: SchedulerView) -> StepPlan:
        return DEFAULT_PLAN

    def observe(self, report: StepReport) -> None:
        pass


class QueueView(abc.Sequence[RequestView]):
    def __init__(self, queue: list[Sequence]) -> None:
        self._queue = queue

    def __len__(self) -> int:
        return len(self._queue)

    def __iter__(self) -> abc.Iterator[RequestView]:
        return map(VIEW, self._queue)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [sequence.view for sequence in self._queue[index]]
        return self._queue[index].view


class LiveView:
    """Implements `hookspecs.SchedulerView`."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._decoding, self._prefills, self._begun = map(
            QueueView, (scheduler.decoding, scheduler.prefills, scheduler.begun)
        )

    @property
    def token_budget(self) -> int:
        return self._scheduler.token_budget

    @property
    def free_sequence_slots(self) -> int:
        return self._scheduler.free_slots

    @property
    def decoding(self) -> QueueView:
        return self._decoding

    @property
    def prefills(self) -> QueueView:
        return self._prefills

    @property
    def begun(self) -> QueueView:
        return self._begun


class Planner:
    def __init__(self, scheduler: Scheduler, metrics: Metrics) -> None:
        self._scheduler = scheduler
        self._view = LiveView(scheduler)
        self._fallbacks = metrics.counter(
            "scheduler_plan_fallbacks", "Plans that the default plan replaced.", ["reason"]
        )
        self._plan = DEFAULT_PLAN
        self.use(DefaultPolicy(), "the host")

    def use(self, policy: SchedulingPolicy, owner: str) -> None:
        self._policy = policy
        self._owner = owner
        self._logged: set[tuple[str, type]] = set()

    def next_batch(self) -> Batch:
        try:
            if (plan := self._policy.plan(self._view)) is not self._plan:  # Plans are frozen.
                self._plan = _checked(plan)
            order = self._rank(plan.prefill_order)
        except FAULTS as error:
            self._log_once("plan", error)
            reason = "error"
        else:
            if batch := self._scheduler.schedule(plan, order):
                return batch
            reason = "empty"
        if batch := self._scheduler.schedule(DEFAULT_PLAN):  # Leases may hold all the room.
            self._fallbacks.labels(reason).inc()
        return batch

    def observe(self, report: StepReport) -> None:
        try:
            self._policy.observe(report)
        except FAULTS as error:
            self._log_once("observe", error)

    def _rank(self, advice: abc.Iterable[RequestView] | None) -> abc.Iterable[Sequence] | None:
        """By priority, then the plan's order, then arrival. It is lazy: a step reads only a few."""
        if advice is None:
            return None
        prefills, known = self._scheduler.prefills[:], self._scheduler.prefill_of
        try:
            advised = dict.fromkeys(map(known.__getitem__, islice(advice, len(prefills))))
        except KeyError:
            raise ValueError("prefill_order may hold only view.prefills") from None
        rest = filterfalse(advised.__contains__, prefills)
        if not prefills or PRIORITY(prefills[0]) == PRIORITY(prefills[-1]):
            return chain(advised, rest)
        return heapq.merge(sorted(advised, key=PRIORITY), rest, key=PRIORITY)

    def _log_once(self, method: str, error: BaseException) -> None:
        """A policy that fails once tends to fail at every step."""
        if (method, type(error)) not in self._logged:
            self._logged.add((method, type(error)))
            logger.error("The policy of %s failed in %s", self._owner, method, exc_info=error)


def _checked(plan: object) -> StepPlan:
    if not isinstance(plan, StepPlan):
        raise TypeError(f"expected a StepPlan, got {type(plan).__name__}")
    for name in ("prefill_token_limit", "max_prefills", "chunk_token_limit", "draft_token_limit"):
        limit = getattr(plan, name)
        if limit is not None and not (isinstance(limit, int) and limit >= 0):
            raise ValueError(f"{name} must be None or an int from 0 up, not {limit!r}")
    return plan
