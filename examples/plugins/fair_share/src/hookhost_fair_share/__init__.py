"""A scheduling policy that shares the engine evenly between sessions."""

from collections.abc import Callable
from itertools import chain
from typing import Annotated

from msgspec import Meta

import hookspecs
from hookspecs import (
    EngineContext,
    Plugin,
    RequestView,
    SchedulerView,
    SchedulingPolicy,
    StepPlan,
    StepReport,
    hookimpl,
    option,
)

Session = tuple[str | None, str | None]


def session_of(view: RequestView) -> Session:
    return view.request.cache_salt, view.request.session_id


class FairPolicy:
    """Keeps an account of tokens for each session that has a request in the engine."""

    def __init__(self, decode_weight: float, report_sessions: Callable[[int], object]) -> None:
        self._decode_weight = decode_weight
        self._report_sessions = report_sessions
        self._accounts: dict[Session, float] = {}
        self._even_share = 0.0  # What a session would have had, if all had been served alike.
        self._sessions: dict[str, Session] = {}
        self._decoding: list[Session] = []

    def plan(self, view: SchedulerView) -> StepPlan:
        live = chain(view.prefills, view.decoding)  # A decode may be preempted, and prefill.
        self._sessions = {r.request.request_id: session_of(r) for r in live}
        self._decoding = [session_of(r) for r in view.decoding]
        # A new session starts at the fair share, or a stream of new ones would starve the old.
        # Credit and debt are capped, so that compute that nobody else wanted is not counted later.
        level, cap = self._even_share, view.token_budget
        accounts = self._accounts = {
            session: min(max(self._accounts.get(session, level), level - cap), level + cap)
            for session in set(self._sessions.values())
        }
        self._report_sessions(len(accounts))
        return StepPlan(prefill_order=sorted(view.prefills, key=lambda r: accounts[session_of(r)]))

    def observe(self, report: StepReport) -> None:
        for request_id, tokens in report.prefill_tokens.items():
            self._charge(self._sessions[request_id], tokens)
        if report.decode_tokens:
            for session in self._decoding:
                self._charge(session, self._decode_weight)

    def _charge(self, session: Session, tokens: float) -> None:
        self._accounts[session] += tokens
        self._even_share += tokens / len(self._accounts)


class FairShare(Plugin):
    """Prefill for the session that has been served least."""

    requires_api = (1, 0)

    class Options(hookspecs.Options, frozen=True):
        fair_decode_weight: Annotated[
            Annotated[float, Meta(ge=0, le=1000)],
            option("What a generated token costs its session, in prompt tokens."),
        ] = 2.0

    @hookimpl
    def host_scheduling_policy(self, engine: EngineContext) -> SchedulingPolicy:
        sessions = engine.metrics.gauge(
            "fair_share_sessions", "Sessions in the latest step's plan."
        )
        return FairPolicy(self.options.fair_decode_weight, sessions.set)
