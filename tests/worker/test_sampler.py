from collections import Counter

import pytest
import torch

from hookspecs import SamplingParams
from host.ops import select_ops
from host.ops.device import CPU, Readback
from host.worker.rules import Rules
from host.worker.sampler import draw, sample
from host.worker.step import Chunk


def step(logits, prompt=(), generated=(), **sampling):
    """The result, and the logits that it was picked from."""
    tokens, rows = [*prompt, *generated], torch.tensor([logits])
    params = SamplingParams(temperature=0, **sampling)
    chunk = Chunk(
        tokens, 0, len(tokens), [], len(prompt), params, Rules.of(params), 0, range(0), True
    )
    [result] = sample(select_ops("native", 2), rows, [chunk], Readback(CPU))[1]()
    return result, rows[0].tolist()


def test_repetition_penalty_covers_prompt_and_reply_once_each():
    _, logits = step([4.0, -4.0, 4.0, 4.0], [0, 1, 1], [2, 2], repetition_penalty=2)
    assert logits == [2, -8, 2, 4]


def test_presence_and_frequency_cover_only_the_reply():
    _, logits = step([0.0] * 4, [0], [1, 2, 2, 2], presence_penalty=0.5, frequency_penalty=1)
    assert logits == [0, -1.5, -3.5, 0]


def test_stop_tokens_are_barred_until_min_tokens():
    settings = {"prompt": [0], "stop_token_ids": [1], "min_tokens": 2}
    assert step([0.0, 9.0, 1.0], generated=[2], **settings)[0].token == 2
    assert step([0.0, 9.0, 1.0], generated=[2, 2], **settings)[0].token == 1


def test_bias_moves_the_choice_but_not_the_logprobs():
    odds = torch.tensor([0.5, 0.3, 0.2]).log().tolist()
    result, _ = step(odds, [0], logit_bias={2: 5.0}, logprobs=1)
    assert (result.token, result.logprobs.rank) == (2, 3)
    assert result.logprobs.logprob == pytest.approx(odds[2])
    assert result.logprobs.top == [(0, pytest.approx(odds[0]))]


def test_draws_are_uniform_across_seeds_and_across_positions():
    for draws in [draw(-1, n) for n in range(10_000)], [draw(n, 5) for n in range(10_000)]:
        tenths = Counter(int(u * 10) for u in draws)
        assert sorted(tenths) == list(range(10))
        assert all(900 < count < 1100 for count in tenths.values())
