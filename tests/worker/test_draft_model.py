"""`worker.open_model`: a draft model's loading, its cache and its draws."""

import json
import random
import shutil

import pytest

from hookspecs import ConfigError
from hookspecs.testing import FakeRequest
from support import Engine, draft_model_of, random_prompt, request
from support.families import families


def opened(served, draft=None, **options):
    engine = Engine(served, ["speculate"], speculative_model=str(draft or served), **options)
    return engine, draft_model_of(engine)


class View(FakeRequest):
    token_ids = None

    def __init__(self, tokens, **fields):
        super().__init__(request(tokens, **fields), 0, 1, running=True)
        self.token_ids = list(tokens)


def guesses(model, views, count, budget=20):
    for _ in range(30):
        if model.catch_up(views, budget) == views:
            passes = zip(range(count), model.guess(views), strict=False)
            return [
                [token for token, _ in own] for own in zip(*(p for _, p in passes), strict=True)
            ]
    return None


@pytest.mark.parametrize("family", families("llama", "qwen3_5"))
def test_a_model_that_drafts_for_itself_is_always_right(tiny_checkpoint, family):
    """Whatever was guessed before, and on a later turn too. So it has the request's draws."""
    engine, model = opened(tiny_checkpoint(family), max_num_seqs=3)
    rng, prompts = random.Random(0), [random_prompt(length) for length in (2, 40, 70)]
    with engine:
        for turn in range(2):
            asked = [{"seed": n, "temperature": n, "frequency_penalty": 1} for n in range(3)]
            views = [View(p, max_tokens=60, **a) for p, a in zip(prompts, asked, strict=True)]
            texts = [
                [*view.token_ids, *(token for one in own for token in one.token_ids)]
                for view, own in zip(views, engine.run(*(v.request for v in views)), strict=True)
            ]
            for _ in range(4):
                some = rng.sample(range(3), rng.randint(1, 3))
                found = guesses(model, [views[n] for n in some], count := rng.randint(1, 6))
                assert found == [texts[n][len(views[n].token_ids) :][:count] for n in some]
                for view, text in zip(views, texts, strict=True):
                    view.token_ids += text[len(view.token_ids) :][: rng.randint(1, 12)]
            for view in views:
                view.running = False
            prompts = [
                [*view.token_ids[: -8 * n or None], 9 + turn] for n, view in enumerate(views)
            ]


def test_its_cache_serves_a_later_turn_only_under_the_same_salt(tiny_checkpoint):
    engine, model = opened(tiny_checkpoint())
    with engine:
        guesses(model, [first := View(prompt := random_prompt(100), cache_salt="a")], 1)
        first.running = False
        other, own = (View([*prompt, 5], cache_salt=salt) for salt in "ba")
        assert model.catch_up([other, own], 0) == [own]


def test_a_request_that_it_cannot_hold_gets_no_guesses_and_others_do(tiny_checkpoint):
    engine, model = opened(tiny_checkpoint(vocab_size=300), tiny_checkpoint(), kv_cache_tokens=128)
    with engine:
        long, first, second = (View(random_prompt(length)) for length in (120, 90, 91))
        for view in long, View([5, 299]):
            assert guesses(model, [view], 1) is None
        assert guesses(model, [first], 1)
        assert guesses(model, [second], 1) is None
        first.running = False
        assert guesses(model, [second], 1)


def test_it_never_guesses_a_token_that_the_served_model_lacks(tiny_checkpoint):
    draft = tiny_checkpoint(vocab_size=700)
    engine, model = opened(tiny_checkpoint(), draft, speculative_model_quantization="int8")
    with engine:
        assert max(*guesses(model, [View([5], temperature=9)], 31)) < 259


def test_another_vocabulary_is_refused_by_name(tiny_checkpoint, tmp_path):
    file = shutil.copytree(tiny_checkpoint(), tmp_path / "other") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    pieces = tokenizer["model"]["vocab"]
    pieces["a"], pieces["b"] = pieces["b"], pieces["a"]
    file.write_text(json.dumps(tokenizer), "utf-8-sig")
    for draft, reason in [
        (file.parent, "its vocabulary is not the served model's .token .* is 'b', not 'a'"),
        (tiny_checkpoint(vocab_size=1000), "its vocabulary .* 1000 tokens, not 259"),
        (tmp_path / "missing", "the model folder .* does not exist"),
    ]:
        with pytest.raises(ConfigError, match=f"the draft model {draft}: {reason}"):
            opened(tiny_checkpoint(), draft)
