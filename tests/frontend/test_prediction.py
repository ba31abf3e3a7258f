"""The usage counts of OpenAI's `prediction`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from host.frontend.prediction import PredictionCount


def counts(prediction, reply):
    count = PredictionCount(prediction)
    for token in reply:
        count.push(token)
    return count.accepted, count.rejected


@pytest.mark.parametrize(
    ("reply", "accepted"),
    [
        (b"abcdefghij", 10),
        (b"abcd", 4),
        (b"abcXefghij", 9),
        (b"Sure: abcdeXYfghij", 10),
        (b"abchij", 6),
        (b"fghijabcde", 10),
        (b"abcabcabc", 3),
        (b"jihgfedcba", 0),
    ],
)
def test_edits_cost_only_the_tokens_that_they_change(reply, accepted):
    assert counts(b"abcdefghij", reply) == (accepted, 10 - accepted)


@given(*[st.lists(st.integers(0, 2), max_size=30)] * 2)
def test_no_token_counts_twice(prediction, reply):
    assert 0 <= counts(prediction, reply)[0] <= min(len(prediction), len(reply))
