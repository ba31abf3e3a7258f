"""Learns how often one request's guesses of each kind are right."""

from collections.abc import Iterable, Sequence

PRIOR_WEIGHT = 4
MEMORY = 0.97


class Odds:
    """A level is a kind of guess, and an index into `priors`."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._tried, self._right = [0.0] * len(priors), [0.0] * len(priors)

    def of(self, level: int) -> float:
        prior = PRIOR_WEIGHT * self._priors[level]
        return (self._right[level] + prior) / (self._tried[level] + PRIOR_WEIGHT)

    def learn(self, levels: Iterable[int], guessed: Iterable[int], true: Iterable[int]) -> None:
        """Up to the first wrong guess, after which the others had no chance."""
        for level, guess, token in zip(levels, guessed, true, strict=False):
            self.fade(level)
            self._tried[level] += 1
            self._right[level] += guess == token
            if guess != token:
                break

    def fade(self, level: int) -> None:
        self._tried[level] *= MEMORY
        self._right[level] *= MEMORY
