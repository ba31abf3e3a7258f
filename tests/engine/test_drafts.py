"""Speculative decoding in the host: whatever a drafter does, only the speed changes."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hookspecs import RequestError, StepPlan
from host.engine import masks
from host.engine.structured.constraints import Grammars
from host.frontend.tokenizer import Tokenizer
from support import Engine, random_prompt, request
from support.families import families
from support.rig import Rig, next_token, some_windows

KINDS = "right", "wrong", "random"


class Oracle:
    """A drafter that knows the replies. A random one is right for a while, at any length."""

    def __init__(self, future, kind, vocab_size, seed=0):
        self.future, self.kind, self.vocab_size = future, kind, vocab_size
        self.rng = random.Random(seed)

    def propose(self, requests, limits):
        drafts = []
        for view, limit in zip(requests, limits, strict=True):
            draft, error = self.future(view, min(limit, 9)), {"right": 0, "wrong": 1, "random": 0.3}
            if self.kind == "random":
                draft = draft[: self.rng.randint(0, 9)]
            slips = [self.rng.random() < error[self.kind] for _ in draft]
            drafts.append([(a + b) % self.vocab_size for a, b in zip(draft, slips, strict=True)])
        return drafts


def rig_s_future(view, count):
    tokens = list(view.token_ids)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(view.token_ids) :]


def drafting(kind="right", **options):
    rig = Rig(**options)
    rig.core.drafts.use(Oracle(rig_s_future, kind, 5), "the test", 5)
    return rig


def joined(outputs):
    """All that a client learns of a reply. Cache hits depend on timing."""
    *before, last = outputs
    done = before if isinstance(last, RequestError) else outputs
    return (
        [token for one in done for token in one.token_ids],
        [entry for one in done for entry in one.logprobs or ()],
        done and done[0].prompt_logprobs,
        str(last) if isinstance(last, RequestError) else last.finish_reason,
    )


def accepted(engine):
    return engine.metrics.value("spec_decode_num_accepted_tokens_total")


@settings(max_examples=150)
@given(st.integers(0, 2**32), st.sampled_from(KINDS))
def test_replies_and_the_cache_stay_right_in_any_history(seed, kind):
    """The rig checks every read, so a rejected token in the cache or in a state would show."""
    rng = random.Random(seed)
    blocks = rng.choice([12, 16, 64])
    options = {"blocks": blocks, "recurrent": rng.choice([0, 0, 2, 5, 30])}
    options |= some_windows(rng, blocks) if rng.random() < 0.4 else {}
    rig, expected, prompts = drafting(kind, **options), [], [[1]]
    for _ in range(8):
        prompt = (rng.choice(prompts) + rng.choices(range(5), k=rng.randint(0, 3)))[:24]
        length, stops = rng.randint(1, 20), rng.choice([[], [], [3]])
        rig.add(prompt, max_tokens=length, stop_token_ids=stops, session_id=rng.choice([None, "a"]))
        tokens = [*prompt]
        while len(tokens) - len(prompt) < length:
            tokens.append(next_token(tokens))
            if tokens[-1] in stops:
                break
        expected.append((tokens[len(prompt) :], "stop" if tokens[-1] in stops else "length"))
        prompts.append(tokens)  # A later turn goes on from this reply.
        for _ in range(rng.randint(0, 6)):
            rig.step()
    rig.drain()
    assert [joined(own)[::3] for own in rig.outputs] == expected


@pytest.mark.parametrize("recurrent", [0, 30])
def test_right_drafts_save_steps_and_are_counted(recurrent):
    rig = drafting(recurrent=recurrent)
    rig.add([1, 2], max_tokens=24)
    rig.drain()
    assert [len(one.token_ids) for one in rig.outputs[0]] == [1, 10, 10, 3]
    assert [(r.decode_tokens, r.draft_tokens) for r in rig.reports[1:]] == [(1, 9), (1, 9), (1, 2)]
    value = rig.metrics.value
    assert [value(f"spec_decode_num_{n}_total") for n in ("drafts", "draft_tokens")] == [3, 20]
    by_place = [value("spec_decode_num_accepted_tokens_per_pos_total", position=n) for n in "02"]
    assert (accepted(rig), by_place) == (20, [3, 2])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("recurrent", [0, 30])
def test_the_next_turn_s_cache_hit_is_as_long_as_without_drafts(kind, recurrent):
    hits = []
    for rig in Rig(recurrent=recurrent), drafting(kind, recurrent=recurrent):
        rig.add([1, 2], max_tokens=24)
        rig.drain()
        rig.add([1, 2, *joined(rig.outputs[0])[0], 3])
        rig.drain()
        hits.append(rig.outputs[1][0].cached_tokens)
    assert hits[0] == hits[1] >= 24


def test_drafts_keep_to_the_budget_and_the_plan_and_leave_prefill_alone():
    for limit, expected in (None, 14), (3, 3), (0, 0):
        rig = drafting(plan=lambda _, limit=limit: StepPlan(draft_token_limit=limit))
        for prompt in [1], [2]:
            rig.add(prompt, max_tokens=40)
        assert [rig.step().draft_tokens for _ in range(2)] == [0, expected]
        rig.add([3])
        assert (rig.step().kind, rig.reports[-1].draft_tokens) == ("mixed", 0)


def test_a_draft_preempts_nobody():
    rig = drafting(blocks=2)
    for prompt in [1], [2]:
        rig.add(prompt, max_tokens=8)
    rig.step()
    assert rig.step().draft_tokens == 4
    assert not rig.metrics.value("num_preemptions_total")


@pytest.mark.parametrize(
    "answer", [None, [], [[1], [2]], [[5]], [[-1]], [[1.5]], ["text"], [7], ZeroDivisionError()]
)
def test_a_drafter_s_nonsense_is_counted_and_ignored(answer, caplog):
    class Broken:
        def propose(self, requests, limits):
            if isinstance(answer, Exception):
                raise answer
            return answer

    rig, plain = Rig(), Rig()
    rig.core.drafts.use(Broken(), "plugin broken", 5)
    for one in rig, plain:
        one.add([1], max_tokens=5)
        one.drain()
    assert rig.outputs == plain.outputs
    assert rig.metrics.value("spec_decode_num_failures_total") >= 3
    assert caplog.text.count("The drafter of plugin broken failed") == 1


class Counting:
    """A logits processor that depends on every token before the row, and fails on the 13th."""

    def wants(self, request):
        return request.session_id == "processed"

    def apply(self, request, tokens, row):
        if len(tokens) - len(request.prompt_token_ids) == 12:
            raise RequestError("unlucky")
        row[sum(tokens) % len(row)] += 3


SAMPLING = [
    {"temperature": 0, "logprobs": 2, "prompt_logprobs": 1},
    {"top_p": 0.9, "top_k": 50, "logprobs": 1, "logprobs_mode": "processed_logprobs"},
    {"stop_token_ids": range(0, 259, 5), "min_tokens": 9, "logprobs": 0},
    {"repetition_penalty": 1.5, "frequency_penalty": 1.0, "allowed_token_ids": range(3, 9)},
    {"bad_words_ids": [[3, 4], [4, 4], [5, 3, 5]], "allowed_token_ids": range(3, 6)},
    {"session_id": "processed", "logprobs": 0},
]


def with_oracle(engine, asked, replies, kind):
    whole = {
        one.request_id: [*one.prompt_token_ids, *tokens]
        for one, (tokens, *_) in zip(asked, replies, strict=True)
    }

    def future(view, count):
        # Past a reply's end it guesses on, as a real drafter would.
        return (whole[view.request.request_id][len(view.token_ids) :] + [7] * count)[:count]

    size = engine.worker.vocab_size
    engine.core.drafts.use(Oracle(future, kind, size), "the test", size)
    return engine


@pytest.mark.parametrize("family", families("qwen4_exp"))
def test_a_family_gives_the_same_bits_under_preemption(tiny_checkpoint, family):
    asked = [
        request(random_prompt(25 + index, index), str(index), max_tokens=45, seed=index, **more)
        for index, more in enumerate(SAMPLING)
    ]

    def run(kind=None):
        engine = Engine(tiny_checkpoint(family), kv_cache_tokens=256, recurrent_states=24)
        engine.core.logits_processors = {"counting": Counting()}
        if kind:
            with_oracle(engine, asked, expected, kind)
        replies = [joined(own) for own in engine.run(*asked)]
        # The next turn reads what was cached while drafts were being verified.
        turn = request([*asked[1].prompt_token_ids, *replies[1][0], 9], "0", seed=1, logprobs=1)
        return engine, replies, joined(*engine.run(turn))

    _, expected, next_turn = run()
    assert expected[-1][-1] == "unlucky" and len(expected[-1][0]) == 12
    for kind in KINDS:
        engine, *found = run(kind)
        assert found == [expected, next_turn]
        assert engine.metrics.value("spec_decode_num_drafts_total")
        assert kind == "wrong" or accepted(engine) > 10
        assert engine.metrics.value("num_preemptions_total") or kind != "wrong"


@pytest.mark.parametrize("kind", KINDS)
def test_a_constrained_reply_is_drafted_up_to_its_grammar_s_end(tiny_checkpoint, monkeypatch, kind):
    """The first grammar begins only after a marker, and the last ends at a stop token."""
    monkeypatch.setattr(masks, "DRAFT_SECONDS", 60)
    monkeypatch.setattr(masks, "SLOW_SECONDS", 60)
    folder = tiny_checkpoint("qwen3_5")
    grammars = Grammars(Tokenizer(folder).vocabulary(), 259)
    texts = 'start: /[a-z]{5}/ "</think>" "{" /[0-9]{6}/ "}"', "start: /[ab]{9,40}/"
    asked = [
        request([5], str(n), max_tokens=50, seed=n, logprobs=1, stop_token_ids=[2]) for n in (0, 1)
    ]

    def run(engine):
        for ticket, (one, text) in enumerate(zip(asked, texts, strict=True)):
            engine.core.add(ticket, one, grammars.start(text))
        return [joined(own) for own in engine.finish(len(asked))]

    expected = run(Engine(folder))
    assert [reason for *_, reason in expected] == ["stop"] * 2
    engine = with_oracle(Engine(folder), asked, expected, kind)
    assert run(engine) == expected
    assert kind != "right" or accepted(engine) > 20
