"""The drafter on fake requests and step times, and then in a server."""

import json
import random
from types import SimpleNamespace

import pytest

from hookhost_speculate import sessions
from hookhost_speculate.drafter import Speculator
from hookhost_speculate.suffix import LONGEST_MATCH, find
from hookspecs import StepReport
from hookspecs.testing import FakeClock, Server, make_request, only_error, run_host
from hookspecs.testing.suites import DrafterSuite


class View(SimpleNamespace):
    __hash__ = object.__hash__

    def __init__(self, tokens, **fields):
        super().__init__(request=make_request(tokens, **fields), token_ids=[*tokens], running=True)


@pytest.mark.parametrize("seed", range(20))
def test_the_longest_and_then_latest_match_is_found(seed):
    rng = random.Random(seed)
    text, other = ("".join(rng.choices("ab\ud800", k=rng.randint(1, 60))) for _ in range(2))
    matches = [
        (n, source is text, end)
        for source in (text, other)
        for end in range(1, len(source))
        for n in range(1, min(end, len(text), LONGEST_MATCH) + 1)
        if source[end - n : end] == text[-n:]
    ]
    length, own, end = max(matches, default=(0, True, len(text)))
    assert find(text, [text, other], 1) == (length, (text if own else other)[end : end + 1])


def test_a_loop_is_drafted_beyond_the_text_s_end():
    assert Speculator(5, None, float).propose([View([9, 1, 2, 1, 2])], [31]) == [[1, 2, 1, 2, 1]]


def drafts_after(first, second, between=()):
    drafter = Speculator(2, None, float)
    for fields in first, *between:
        drafter.propose([view := View([1, 2, 3, 4] if fields is first else [8, 9], **fields)], [9])
        view.running = False
    return drafter.propose([View([7, 1, 2], **second)], [9])[0]


def test_only_a_session_s_own_turns_under_its_own_salt_are_searched(monkeypatch):
    own = {"session_id": "a", "cache_salt": "x"}
    assert drafts_after(own, own) == drafts_after(own, own, [{"session_id": "b"}]) == [3, 4]
    assert drafts_after(own, own | {"cache_salt": "y"}) == []
    assert drafts_after(own, own | {"session_id": "b"}) == drafts_after({}, {}) == []
    assert drafts_after(own | {"session_final": True}, own) == []
    monkeypatch.setattr(sessions, "MOST_SESSION_TOKENS", 5)
    assert drafts_after(own, own, [{"session_id": "b"}]) == []


def test_a_prediction_is_drafted_from_the_reply_s_start_and_found_again_after_an_edit():
    drafter, view = Speculator(3, None, float), View([1, 2], prediction_token_ids=range(10, 20))
    view.token_ids += [10]
    assert drafter.propose([view], [9]) == [[11, 12, 13]]
    view.token_ids += [11, 99, 15]
    assert drafter.propose([view], [9]) == [[16, 17, 18]]


class SmallModel:
    """A `DraftModel` that knows the texts, but errs by chance. A pass takes `seconds`."""

    def __init__(self, right, seconds):
        self.right, self.seconds = right, seconds

    def catch_up(self, requests, budget):
        return requests

    def guess(self, requests):
        for ahead in range(31):
            self.clock.advance(self.seconds)
            true = [view.text[len(view.token_ids) + ahead] for view in requests]
            yield [(token + (self.rng.random() > self.right), 0.6) for token in true]


def speed_up(streams, copies, free_rows, seed=0, model=None):
    """On a noisy machine where so many rows cost what one does, and further rows their share.

    Each reply follows its prompt, and at each token leaves it with the chance `1 - copies`.
    """
    rng, clock = random.Random(seed), FakeClock()
    drafter, began = Speculator(None, model, clock), clock()
    if model:
        model.rng, model.clock = rng, clock
    views, plain = [], 0
    for _ in range(streams):
        prompt = rng.choices(range(300), k=600)
        text = prompt + [t if rng.random() < copies else rng.randrange(300) for t in prompt]
        views.append(View(text[:601]))
        views[-1].text = text
    while max(len(view.token_ids) for view in views) < 1160:
        before, drafts = clock(), drafter.propose(views, [31] * streams)
        for view, draft in zip(views, drafts, strict=True):
            true = view.text[len(view.token_ids) :]
            right = next((n for n, token in enumerate(draft) if token != true[n]), len(draft))
            view.token_ids += true[: right + 1]
            plain += (right + 1) * max(streams / free_rows, 1) / streams
        drafted = sum(map(len, drafts))
        cost = max((streams + drafted) / free_rows, 1)
        seconds = clock() - before + cost * rng.uniform(0.9, 1.2)
        clock.advance(cost)
        report = {"step_id": 0, "kind": "decode", "prefill_tokens": {}, "contended": False}
        report |= {"decode_tokens": streams, "draft_tokens": drafted}
        drafter.costs.learn(StepReport(service_seconds=seconds, **report))
    return plain / (clock() - began)


@pytest.mark.parametrize("seed", range(3))
def test_auto_drafts_where_it_pays_and_not_under_load(seed):
    assert speed_up(1, 0.98, 8, seed) > 5
    assert speed_up(1, 0, 1, seed) > 0.97
    assert speed_up(16, 0, 8, seed) > 0.97
    assert speed_up(16, 0.8, 8, seed) > 0.97


@pytest.mark.parametrize("seed", range(3))
def test_auto_asks_a_draft_model_only_where_it_pays(seed):
    assert speed_up(1, 0, 8, seed, SmallModel(right=0.7, seconds=0.08)) > 1.9
    assert speed_up(1, 0.98, 8, seed, SmallModel(right=0.7, seconds=0.08)) > 5
    assert speed_up(1, 0, 8, seed, SmallModel(right=0, seconds=0.08)) > 0.95
    assert speed_up(1, 0, 8, seed, SmallModel(right=0.7, seconds=1)) > 0.95
    assert speed_up(16, 0, 8, seed, SmallModel(right=0.7, seconds=0.08)) > 0.97


@pytest.mark.parametrize(
    "flag", ["--num-speculative-tokens=32", "--speculative-model-quantization=int8"]
)
def test_a_bad_option_is_refused_by_name(flag):
    assert flag[2:].split("=")[0] in only_error(run_host("serve", "--plugins=speculate", flag))


@pytest.mark.slow
class TestConformance(DrafterSuite):
    plugin = "speculate"


def streamed(server, **fields):
    body = {"prompt": "abcab" * 4, "stream": True, "stream_options": {"include_usage": True}}
    lines = server.http.post("/v1/completions", json=body | fields).text.splitlines()
    *chunks, last = (json.loads(line[6:]) for line in lines if line.startswith("data: {"))
    choices = [chunk["choices"][0] for chunk in chunks]
    logprobs = [
        value for one in choices if one["logprobs"] for value in one["logprobs"]["token_logprobs"]
    ]
    ending = choices[-1]["finish_reason"], choices[-1].get("stop_reason")
    return (
        "".join(one["text"] for one in choices),
        logprobs,
        ending,
        last["usage"]["completion_tokens"],
    )


@pytest.mark.parametrize(
    ("family", "flags", "with_model"),
    [
        ("llama", [], False),
        pytest.param("qwen3_5", ["--tensor-parallel-size=2"], True, marks=pytest.mark.slow),
        pytest.param("qwen4_exp", ["--tensor-parallel-size=2"], False, marks=pytest.mark.slow),
    ],
)
@pytest.mark.exhaustive_after(1)
def test_a_server_answers_as_one_without_it(tiny_checkpoint, family, flags, with_model):
    """With three letters to choose from, many drafts are right. Stops fall within accepted runs."""
    others = "scheduler_compute_share" + ",ple_offload" * (family == "qwen4_exp")
    folder, flags = tiny_checkpoint(family), [*flags, "--threads=1"]
    plugins = f"--plugins=speculate,{others}", "--num-speculative-tokens=6"
    plugins += (f"--speculative-model={folder}",) * with_model
    with Server(folder, *flags, *plugins) as server, Server(folder, *flags) as plain:
        letters = server.http.post("/tokenize", json={"prompt": "abc"}).json()["tokens"]
        for seed in range(12):
            asked = {"seed": seed, "max_tokens": 20 + seed, "logprobs": 1, "temperature": seed % 2}
            asked |= (
                {"structured_outputs": {"regex": "[abc]{25}"}}
                if seed % 3 == 2
                else {"allowed_token_ids": letters}
            )
            text, *_ = expected = streamed(plain, **asked)
            assert streamed(server, **asked) == expected
            # The later string is listed first, and one ends in the step that reaches max_tokens.
            for stop in [text[8:-1], text[4:12]], [text[:-1]]:
                assert streamed(server, stop=stop, **asked) == streamed(plain, stop=stop, **asked)
        assert server.metric("spec_decode_num_accepted_tokens_total") > 100
        assert not server.complaints
