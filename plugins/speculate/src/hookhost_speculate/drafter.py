"""Chooses, in each step, whose guesses to draft for each request, and how many."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from hookhost_speculate.cost import Costs
from hookhost_speculate.draft import Draft
from hookhost_speculate.model import ModelGuesses
from hookhost_speculate.sessions import Sessions
from hookhost_speculate.suffix import Matcher
from hookspecs import DraftModel, RequestView

MOST_TOKENS = 31
LEAST_GAIN = 1.03
"""Costs are noisy, so a smaller expected speed-up is not worth trying."""
CATCH_UP = 4
"""The draft model's prefill in a step, in tokens for each that may be drafted."""

Chances = Mapping[RequestView, Sequence[float]]


class Reply(NamedTuple):
    matcher: Matcher
    model: ModelGuesses


class Plan(NamedTuple):
    rate: float
    """The tokens expected a second, or 0 if the costs are not known yet."""
    rows: Sequence[RequestView]
    """Each request, once for each of its tokens to draft."""


class Speculator:
    def __init__(
        self, fixed: int | None, model: DraftModel | None, clock: Callable[[], float]
    ) -> None:
        """Without a `fixed` length, it drafts what the measured costs say will pay."""
        self.costs = Costs()
        self._fixed, self._model, self._clock = fixed, model, clock
        self._sessions = Sessions()
        self._replies: dict[RequestView, Reply] = {}

    def propose(self, requests: Sequence[RequestView], limits: Sequence[int]) -> list[list[int]]:
        for view in [view for view in self._replies if not view.running]:
            matcher = self._replies.pop(view).matcher
            matcher.catch_up(view.token_ids)
            self._sessions.add(view, matcher.text)
        most = self._fixed or MOST_TOKENS
        room = {view: min(limit, most) for view, limit in zip(requests, limits, strict=True)}
        drafts = {view: self._reply(view).matcher.guess(room[view]) for view in requests}
        spent = self._ask_model(self._model, drafts, room) if self._model else 0
        if self._fixed:
            return [draft.tokens for draft in drafts.values()]
        rows = Counter(self._plan({v: draft.chances for v, draft in drafts.items()}, spent).rows)
        return [draft.tokens[: rows[view]] for view, draft in drafts.items()]

    def _reply(self, view: RequestView) -> Reply:
        if view not in self._replies:
            request, earlier = view.request, self._sessions.texts(view)
            matcher = Matcher(request.prompt_token_ids, request.prediction_token_ids, earlier)
            self._replies[view] = Reply(matcher, ModelGuesses())
        for part in self._replies[view]:
            part.catch_up(view.token_ids)
        return self._replies[view]

    def _ask_model(
        self, model: DraftModel, drafts: dict[RequestView, Draft], room: Mapping[RequestView, int]
    ) -> float:
        """Replace the drafts that the model is likely to beat. Returns its passes' seconds."""
        weak = {
            view: guesses
            for view, draft in drafts.items()
            if room[view]
            and max(draft.chances, default=0) < (guesses := self._replies[view].model).odds
        }

        def goes_on(spent: float) -> bool:
            growing = [v for v, guesses in weak.items() if len(guesses.draft.tokens) < room[v]]
            if self._fixed or not growing:
                return bool(growing)
            now = {view: draft.chances for view, draft in drafts.items()}
            hoped = now | {view: weak[view].draft.after(weak[view].odds) for view in growing}
            gain = LEAST_GAIN if spent == 0 else 1
            rate = self._plan(hoped, spent + self.costs.of_pass).rate
            return rate > gain * self._plan(now, spent).rate

        if not goes_on(0):
            self.costs.skip_pass()
            return 0
        began = self._clock()
        ready = model.catch_up([*weak], CATCH_UP * sum(room[view] for view in weak))
        weak = {view: weak[view] for view in ready}
        passes, spent, last = model.guess(ready), 0.0, self._clock()
        while goes_on(spent):
            for view, guess in zip(ready, next(passes), strict=True):
                if len(weak[view].draft.tokens) < room[view]:
                    weak[view].add(*guess)
                    drafts[view] = weak[view].draft
            self.costs.learn_pass(seconds := self._clock() - last)
            spent, last = spent + seconds, last + seconds
        self.costs.drafting_seconds = last - began
        return spent

    def _plan(self, chances: Chances, spent: float) -> Plan:
        """Take the likeliest tokens of all requests, as many as give the most tokens a second."""
        slots = [(chance, view) for view, own in chances.items() for chance in own]
        slots.sort(key=lambda slot: -slot[0])
        costs = self.costs.of_drafts(len(chances), len(slots))
        yields = accumulate((chance for chance, _ in slots), initial=float(len(chances)))
        rates = [tokens / (cost + spent) for tokens, cost in zip(yields, costs, strict=False)]
        if not rates or max(rates) <= LEAST_GAIN * rates[0]:
            return Plan(max(rates[:1], default=0), [])
        return Plan(max(rates), [view for _, view in slots[: rates.index(max(rates))]])
