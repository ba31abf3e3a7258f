"""Keeps each request's and each session's text, and chooses how much to draft."""

from collections import OrderedDict, deque
from collections.abc import Sequence
from hashlib import sha256
from itertools import accumulate

from hookhost_speculate.cost import Costs
from hookhost_speculate.suffix import Reply
from hookspecs import RequestView

MOST_TOKENS = 31
TURNS = 4
"""How many of a session's earlier requests are searched."""
MOST_SESSION_TOKENS = 2**22
LEAST_GAIN = 1.03
"""Costs are noisy, so a smaller expected speed-up is not worth trying."""

SessionKey = tuple[str, bytes]


def _session(view: RequestView) -> SessionKey | None:
    """It includes the salt, since the speed of a reply would betray another tenant's text."""
    request = view.request
    if not request.session_id:
        return None
    return request.session_id, sha256((request.cache_salt or "").encode()).digest()


class Sessions:
    """The texts of their latest turns. Those used longest ago are dropped first."""

    def __init__(self) -> None:
        self._turns: OrderedDict[SessionKey, deque[str]] = OrderedDict()
        self._tokens = 0

    def texts(self, view: RequestView) -> Sequence[str]:
        key = _session(view)
        return tuple(self._turns.get(key, ())) if key else ()

    def add(self, view: RequestView, text: str) -> None:
        if not (key := _session(view)):
            return
        turns = self._turns.pop(key, None) or deque(maxlen=TURNS)
        self._tokens -= sum(map(len, turns))
        if not view.request.session_final:
            turns.appendleft(text)
            self._turns[key] = turns
            self._tokens += sum(map(len, turns))
        while self._tokens > MOST_SESSION_TOKENS:
            self._tokens -= sum(map(len, self._turns.popitem(last=False)[1]))


class SuffixDrafter:
    def __init__(self, fixed: int | None) -> None:
        """Without a `fixed` length, it drafts what the measured costs say will pay."""
        self.costs = Costs()
        self._fixed = fixed
        self._sessions = Sessions()
        self._replies: dict[RequestView, tuple[Reply, Sequence[str]]] = {}
        """Each with its session's earlier turns."""

    def propose(self, requests: Sequence[RequestView], limits: Sequence[int]) -> list[list[int]]:
        for view in [view for view in self._replies if not view.running]:
            reply, _ = self._replies.pop(view)
            reply.catch_up(view.token_ids)
            self._sessions.add(view, reply.text)
        guesses = []
        for view, limit in zip(requests, limits, strict=True):
            if view not in self._replies:
                self._replies[view] = Reply(), self._sessions.texts(view)
            reply, earlier = self._replies[view]
            reply.catch_up(view.token_ids)
            guesses.append(reply.guess(earlier, min(limit, self._fixed or MOST_TOKENS)))
        if self._fixed:
            return [tokens for tokens, _ in guesses]
        counts = self._choose([chances for _, chances in guesses])
        return [tokens[:count] for (tokens, _), count in zip(guesses, counts, strict=True)]

    def _choose(self, chances: Sequence[Sequence[float]]) -> list[int]:
        """Take the likeliest tokens of all requests, as many as give the most tokens a second."""
        counts = [0] * len(chances)
        slots = sorted(((p, i) for i, own in enumerate(chances) for p in own), reverse=True)
        costs = self.costs.of_drafts(len(chances), len(slots))
        yields = accumulate((p for p, _ in slots), initial=float(len(chances)))
        rates = [tokens / cost for tokens, cost in zip(yields, costs, strict=False)]
        if rates and max(rates) > LEAST_GAIN * rates[0]:
            for _, index in slots[: rates.index(max(rates))]:
                counts[index] += 1
        return counts
