"""A request's lists of token ids, converted once, since the sampler reads them at every step."""

from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from hookspecs import SamplingParams


class Rules(NamedTuple):
    biased: "array[int]"
    biases: "array[float]"
    stops: "array[int]"
    allowed: "array[int]"
    """Empty if all are."""
    bad_endings: Mapping[tuple[int, ...], "array[int]"]
    """For the start of each bad word, the tokens that would complete it."""
    bad_lengths: frozenset[int]

    @classmethod
    def of(cls, sampling: SamplingParams) -> Self:
        endings: dict[tuple[int, ...], array[int]] = {}
        for *start, last in sampling.bad_words_ids or ():
            endings.setdefault(tuple(start), array("q")).append(last)
        return cls(
            array("q", list(sampling.logit_bias)),
            array("f", list(sampling.logit_bias.values())),
            array("q", sampling.stop_token_ids),
            array("q", sampling.allowed_token_ids or ()),
            endings,
            frozenset(map(len, endings)),
        )

    def banned_after(self, reply: Sequence[int]) -> "array[int]":
        banned = array("q")
        for length in self.bad_lengths:
            if length <= len(reply):
                banned.extend(self.bad_endings.get(tuple(reply[len(reply) - length :]), ()))
        return banned
