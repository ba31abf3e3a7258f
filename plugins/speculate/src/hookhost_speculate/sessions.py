"""Keeps the text of each session's latest turns."""

from collections import OrderedDict, deque
from collections.abc import Sequence
from hashlib import sha256

from hookspecs import RequestView

TURNS = 4
"""How many of a session's earlier requests are searched."""
MOST_SESSION_TOKENS = 2**22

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
