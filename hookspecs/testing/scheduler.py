"""Runs a policy's plans on a fake clock, with no model and no KV cache."""

import bisect
import hashlib
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hookspecs.generate import GenerateRequest
from hookspecs.scheduling import SchedulingPolicy, StepPlan, StepReport
from hookspecs.testing.contexts import FakeEngine
from hookspecs.testing.requests import make_request


@dataclass(eq=False)
class FakeRequest:
    """A `RequestView`."""

    request: GenerateRequest
    arrival_time: float
    remaining_tokens: int
    computed_tokens: int = 0
    running: bool = False
    blocked: bool = False
    """Set it, and the cache has no room for the prompt: neither it nor any after it can begin."""
    cached: int = 0
    """Set it, and so many tokens turn out to be in the prefix cache when the prompt begins."""
    number: int = 0
    """Its place in the order of arrival."""

    @property
    def token_ids(self) -> list[int]:
        """Its reply is all zeros."""
        prompt = self.request.prompt_token_ids
        return [*prompt, *[0] * (self.computed_tokens + self.remaining_tokens - len(prompt))]

    @property
    def seed(self) -> int:
        return self.request.sampling.seed or 0

    def prefix_digest(self, end: int) -> bytes:
        """A variant's name stands for its values."""
        content = self.request.cache_salt or "", self.request.variant, self.token_ids[:end]
        return hashlib.sha256(repr(content).encode()).digest()

    @property
    def finished(self) -> bool:
        limit = self.request.sampling.max_tokens
        tokens = self.computed_tokens + self.remaining_tokens
        return limit is not None and tokens - len(self.request.prompt_token_ids) >= max(limit, 1)


class FakeScheduler:
    """A `SchedulerView` that follows plans as the host does, but never preempts by itself.

    A plan that the host would replace with its default one raises here.
    """

    def __init__(self, policy: SchedulingPolicy, engine: FakeEngine) -> None:
        self.policy = policy
        self.clock = engine.clock
        self.token_budget = engine.config.max_num_batched_tokens
        self.decoding: list[FakeRequest] = []
        self.prefills: list[FakeRequest] = []
        self.reports: list[StepReport] = []
        self._slots = engine.config.max_num_seqs
        self._numbers = itertools.count()

    @property
    def begun(self) -> list[FakeRequest]:
        return [one for one in self.prefills if one.running]

    @property
    def free_sequence_slots(self) -> int:
        return self._slots - len(self.decoding) - len(self.begun)

    def add(self, length: int, max_tokens: int | None = 1, **fields: Any) -> FakeRequest:
        """A prompt arrives. Ids count up from "0", and keywords are those of `make_request`."""
        number = next(self._numbers)
        request = make_request([3] * length, str(number), max_tokens=max_tokens, **fields)
        self.put_back(added := FakeRequest(request, self.clock(), length, number=number))
        return added

    def remove(self, request: FakeRequest) -> None:
        """It leaves the queues and loses its KV, as when it is aborted, preempted or parked."""
        (self.decoding if request in self.decoding else self.prefills).remove(request)
        request.remaining_tokens += request.computed_tokens
        request.running, request.computed_tokens = False, 0

    def put_back(self, request: FakeRequest) -> None:
        """One that was removed waits among the prefills, to compute all its tokens again."""
        bisect.insort(self.prefills, request, key=_rank)

    def cost(self, decodes: int, chunks: Mapping[FakeRequest, int]) -> float:
        """The seconds that a step takes. Override it for another machine."""
        return 0.02 + 0.001 * (decodes + sum(chunks.values()))

    def step(self) -> StepReport:
        plan = self.policy.plan(self)
        assert isinstance(plan, StepPlan), f"the plan is {plan!r}, and not a StepPlan"
        decodes = self.decoding[:] if plan.run_decodes else []
        chunks = self._chunks(plan, self.token_budget - len(decodes))
        could_prefill = self.begun or (self.prefills and self._has_room(self.prefills[0]))
        assert decodes or chunks, f"the plan runs nothing, so the host would replace it: {plan}"

        self.clock.advance(seconds := self.cost(len(decodes), chunks))
        report = StepReport(
            step_id=len(self.reports) + 1,
            kind="decode" if not chunks else "mixed" if decodes else "prefill",
            decode_tokens=len(decodes),
            decode_context=sum(one.computed_tokens for one in decodes),
            prefill_tokens={one.request.request_id: count for one, count in chunks.items()},
            prefill_starts={one.request.request_id: one.computed_tokens for one in chunks},
            service_seconds=seconds,
            contended=bool(self.decoding and could_prefill),
        )
        for one, count in (dict.fromkeys(decodes, 1) | chunks).items():
            self._advance(one, count)
        self.reports.append(report)
        self.policy.observe(report)
        return report

    def _has_room(self, request: FakeRequest) -> bool:
        return not request.blocked and self.free_sequence_slots > 0

    def _chunks(self, plan: StepPlan, budget: int) -> dict[FakeRequest, int]:
        tokens, prompts, largest = (
            _limit(plan, name)
            for name in ("prefill_token_limit", "max_prefills", "chunk_token_limit")
        )
        advice: Any = () if plan.prefill_order is None else plan.prefill_order
        order = dict.fromkeys([*itertools.islice(advice, len(self.prefills)), *self.prefills])
        assert len(order) == len(self.prefills), "prefill_order may hold only view.prefills"

        chunks: dict[FakeRequest, int] = {}
        admitting = True
        for one in sorted(order, key=lambda one: one.request.priority):
            room = min(min(budget, tokens) - sum(chunks.values()), largest)
            if not room or len(chunks) == prompts:
                break
            if not one.running and (admitting := admitting and self._has_room(one)):
                one.running, one.computed_tokens = True, one.cached
                one.remaining_tokens -= one.cached
            if one.running:
                chunks[one] = int(min(one.remaining_tokens, room))
        return chunks

    def _advance(self, request: FakeRequest, count: int) -> None:
        request.computed_tokens += count
        request.remaining_tokens -= count
        if request.remaining_tokens:
            return
        request.remaining_tokens = 1  # The token that has just been sampled.
        if request not in self.decoding:
            self.prefills.remove(request)
            bisect.insort(self.decoding, request, key=_rank)
        if request.finished:
            self.decoding.remove(request)
            request.running = False


def _rank(request: FakeRequest) -> tuple[int, int]:
    return request.request.priority, request.number


def _limit(plan: StepPlan, name: str) -> float:
    if (limit := getattr(plan, name)) is None:
        return math.inf
    assert isinstance(limit, int) and limit >= 0, f"{name} is {limit!r}, and not an int from 0 up"
    return limit
