"""The inputs and outputs of a scheduling policy. The policy advises, and the host decides."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, Protocol

from msgspec import Struct

from hookspecs.generate import GenerateRequest

StepKind = Literal["decode", "prefill", "mixed", "restore"]


class RequestView(Protocol):
    """A live, read-only request. It is the same hashable object for the request's whole life."""

    @property
    def request(self) -> GenerateRequest: ...

    @property
    def arrival_time(self) -> float:
        """On the engine's clock."""

    @property
    def token_ids(self) -> Sequence[int]:
        """The prompt and the reply so far. It grows in place; do not change it. Since API 1.1."""

    @property
    def seed(self) -> int:
        """Its own, or the one that the engine chose for it. Since API 1.1."""

    @property
    def computed_tokens(self) -> int:
        """Tokens whose KV is in the cache. Cache hits count once the request is running."""

    @property
    def remaining_tokens(self) -> int:
        """Tokens to compute before the next one can be sampled."""

    @property
    def running(self) -> bool:
        """Whether it holds a sequence slot and KV blocks."""

    def prefix_digest(self, end: int) -> bytes:
        """Names the KV of its first `end` tokens, under any one fingerprint. Since API 1.1.

        It covers those tokens, the `cache_salt` and the variant's values, but not the variant's
        name. It is the same after a restart, and with any number of ranks.
        """


class SchedulerView(Protocol):
    """The live queues, each in order of priority and then arrival. They may be kept.

    A request can leave them between any two steps, with no report. It may be back later, among
    the prefills, if it was only parked because its client read too slowly.
    """

    @property
    def token_budget(self) -> int:
        """Most tokens in one step. Each decode takes one, before any prefill."""

    @property
    def free_sequence_slots(self) -> int: ...

    @property
    def decoding(self) -> Sequence[RequestView]: ...

    @property
    def prefills(self) -> Sequence[RequestView]:
        """Running and waiting prompts, and preempted or parked requests that must be recomputed."""

    @property
    def begun(self) -> Sequence[RequestView]:
        """Those of `prefills` that are running. It stays short however many requests wait."""


class StepPlan(Struct, frozen=True, kw_only=True):
    """Advice for one step. The defaults run every decode and fill the budget with prefill."""

    run_decodes: bool = True
    prefill_token_limit: int | None = None
    """Most prompt tokens in the step."""
    max_prefills: int | None = None
    """Most prompts in the step. One that cannot run hands its place to the next."""
    prefill_order: Iterable[RequestView] | None = None
    """Ranks prompts of equal priority. Those left out follow in order of arrival.

    A waiting prompt that has no room holds back the waiting ones after it.
    """
    chunk_token_limit: int | None = None
    """Most tokens of any one prompt."""
    draft_token_limit: int | None = None
    """Most drafted tokens in the step. Only a step without prefill has any. Since API 1.1."""


class StepReport(Struct, frozen=True, kw_only=True):
    """What a step really did."""

    step_id: int
    kind: StepKind
    """A restore samples from a checkpoint, and computes no tokens. A transfer takes no step."""
    decode_tokens: int
    decode_context: int = 0
    """The computed tokens of the requests that decoded, summed."""
    prefill_tokens: Mapping[str, int]
    """Tokens computed, by request id. A request that this step preempted can be among them."""
    prefill_starts: Mapping[str, int] = {}
    """The position at which each of those chunks began."""
    service_seconds: float
    """Completion minus the later of dispatch and the previous step's completion."""
    contended: bool
    """Whether both a decode and a prefill could have run."""
    draft_tokens: int = 0
    """Verified beside `decode_tokens`, whether or not they were accepted. Since API 1.1."""


class SchedulingPolicy(Protocol):
    """Called on the engine's thread, for every step: keep both methods quick.

    A restore step has no plan, nor has a decode step that is launched ahead because no prompt
    could run. While transfers hold the cache, a plan may lead to no step.
    """

    def plan(self, view: SchedulerView) -> StepPlan:
        """Advise on the next step.

        A plan that raises, is malformed, or runs nothing is counted in
        `scheduler_plan_fallbacks_total` and replaced by the default plan.
        """

    def observe(self, report: StepReport) -> None:
        """Learn what the step did. An exception is logged, and the engine goes on."""
