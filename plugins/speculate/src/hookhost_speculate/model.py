"""How well the draft model's guesses do for one request."""

from collections.abc import Sequence

from hookhost_speculate.draft import Draft
from hookhost_speculate.odds import Odds

PRIORS = 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.95
"""The chance that a guess is right, by the probability that the draft model gave it."""
USUAL = 0.6


class ModelGuesses:
    def __init__(self) -> None:
        self.draft = Draft()
        self._levels: list[int] = []
        self._length = 0
        self._by_level, self._overall = Odds(PRIORS), Odds([USUAL])

    @property
    def odds(self) -> float:
        """Of a guess that has not been made yet."""
        return self._overall.of(0)

    def catch_up(self, tokens: Sequence[int]) -> None:
        """While the model is not asked, its record fades, so that it gets another try."""
        if guessed := self.draft.tokens:
            self._by_level.learn(self._levels, guessed, new := tokens[self._length :])
            self._overall.learn([0] * len(guessed), guessed, new)
        else:
            self._overall.fade(0)
        self.draft, self._levels, self._length = Draft(), [], len(tokens)

    def add(self, token: int, probability: float) -> None:
        self._levels.append(level := min(int(probability * len(PRIORS)), len(PRIORS) - 1))
        self.draft.add(token, self._by_level.of(level))
