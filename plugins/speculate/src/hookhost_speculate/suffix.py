"""Guesses a reply's next tokens: what followed the longest earlier match of its end.

Tokens are kept as the characters of a string, whose search needs no index and runs in C.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

LONGEST_MATCH = 64
PRIORS = 0.0, 0.2, 0.4, 0.65, 0.85, 0.92, 0.95, 0.95
"""The chance that a guess is right, by the bit length of its match's length."""
PRIOR_WEIGHT = 4
MEMORY = 0.97


class Guess(NamedTuple):
    matched: int = 0
    """How many tokens before it are the same as the reply's last."""
    text: str = ""


def _level(matched: int) -> int:
    return min(matched, LONGEST_MATCH).bit_length()


def find(text: str, sources: Iterable[str], length: int) -> Guess:
    """Of equal matches, the latest in the first source wins."""
    best = Guess()
    for source in sources:
        most, end = min(len(text), LONGEST_MATCH), len(source) - 1
        while (n := best.matched + 1) <= most and (at := source.rfind(text[-n:], 0, end)) >= 0:
            end = at + n
            while n < min(most, end) and source[end - n - 1] == text[-n - 1]:
                n += 1
            following = source[end : end + length]
            if source is text:  # A match near the end is a loop, which may go on.
                following = (following * length)[:length]
            best = Guess(n, following)
    return best


class Reply:
    """One request's text, and how well its guesses have done, whether or not they were drafted."""

    def __init__(self) -> None:
        self.text = ""
        self._guess = Guess()
        self._tried, self._right = [0.0] * len(PRIORS), [0.0] * len(PRIORS)

    def catch_up(self, tokens: Sequence[int]) -> None:
        new = "".join(map(chr, tokens[len(self.text) :]))
        for matched, (guessed, true) in enumerate(
            zip(self._guess.text, new, strict=False), self._guess.matched
        ):
            level = _level(matched)
            self._tried[level] = MEMORY * self._tried[level] + 1
            self._right[level] = MEMORY * self._right[level] + (guessed == true)
            if guessed != true:
                break
        self.text += new
        self._guess = Guess()

    def guess(self, earlier: Iterable[str], length: int) -> tuple[list[int], list[float]]:
        """The tokens, and for each the chance that all up to it are right."""
        self._guess = find(self.text, [self.text, *earlier], length)
        matched, text = self._guess
        odds = (self._odds(_level(matched + index)) for index in range(len(text)))
        return list(map(ord, text)), list(accumulate(odds, mul))

    def _odds(self, level: int) -> float:
        return (self._right[level] + PRIOR_WEIGHT * PRIORS[level]) / (
            self._tried[level] + PRIOR_WEIGHT
        )
