"""Guesses a reply's next tokens: what followed the longest earlier match of its end.

Tokens are kept as the characters of a string, whose search needs no index and runs in C.
"""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple

from hookhost_speculate.draft import Draft
from hookhost_speculate.odds import Odds

LONGEST_MATCH = 64
PRIORS = 0.0, 0.2, 0.4, 0.65, 0.85, 0.92, 0.95, 0.95
"""The chance that a guess is right, by the bit length of its match's length."""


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


def as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


class Matcher:
    """One request's text, and how well its guesses have done, whether or not they were drafted."""

    def __init__(
        self, prompt: Sequence[int], prediction: Sequence[int], earlier: Sequence[str]
    ) -> None:
        """`earlier` are the texts of its session's earlier turns."""
        self.text = as_text(prompt)
        # The prompt's end leads up to the prediction, so that the reply's first tokens find it.
        self._predicted = self.text[-LONGEST_MATCH:] + as_text(prediction) if prediction else ""
        self._earlier = earlier
        self._guess = Guess()
        self._odds = Odds(PRIORS)

    def catch_up(self, tokens: Sequence[int]) -> None:
        new, (matched, guessed) = tokens[len(self.text) :], self._guess
        self._odds.learn(map(_level, count(matched)), map(ord, guessed), new)
        self.text += as_text(new)
        self._guess = Guess()

    def guess(self, length: int) -> Draft:
        self._guess = find(self.text, [self._predicted, self.text, *self._earlier], length)
        draft = Draft()
        for matched, token in enumerate(self._guess.text, self._guess.matched):
            draft.add(ord(token), self._odds.of(_level(matched)))
        return draft
