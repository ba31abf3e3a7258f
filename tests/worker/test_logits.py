"""Plugins' logits processors, on the real core and worker."""

import pytest

from hookspecs import RequestError
from support import Engine, random_prompt, request

pytestmark = pytest.mark.usefixtures("samples")


@pytest.fixture(scope="module")
def engine(samples, tiny_checkpoint):
    with Engine(tiny_checkpoint(), plugins=["bender"], max_num_batched_tokens=16) as engine:
        yield engine


def bent(how, length=3, **fields):
    return request(random_prompt(length), extensions={"bend": how}, **{"max_tokens": 3} | fields)


def tokens(outputs):
    return [token for output in outputs for token in output.token_ids]


def test_it_sees_the_tokens_up_to_the_one_to_sample(engine):
    assert tokens(*engine.run(bent("count", length=40))) == [40, 41, 42]


def test_it_comes_after_the_bias_and_leaves_logprobs_the_model_s_own(engine):
    [bent_outputs] = engine.run(bent(9, logit_bias={9: -100}, logprobs=2, max_tokens=1))
    [plain] = engine.run(request(random_prompt(3), logit_bias={9: 100}, logprobs=2, max_tokens=1))
    assert bent_outputs == plain


def test_it_cannot_undo_min_tokens(engine):
    found = tokens(*engine.run(bent(9, stop_token_ids=[9], min_tokens=2, max_tokens=9)))
    assert found.index(9) == 2


@pytest.mark.parametrize(("plugins", "token"), [("bender,doubler", 18), ("doubler,bender", 8)])
def test_processors_apply_in_the_order_of_their_plugins(tiny_checkpoint, plugins, token):
    with Engine(tiny_checkpoint(), plugins=plugins.split(",")) as engine:
        assert tokens(*engine.run(bent(9, logit_bias={4: 100}, max_tokens=1))) == [token]


@pytest.mark.parametrize(
    ("how", "status", "message"),
    [
        ("exit on arrival", 500, "plugin bender failed in its logits processor: SystemExit"),
        ("raise", 500, "plugin bender failed in its logits processor: KeyError"),
        ("refuse", 403, "not this one"),
        ("copy", 500, "must change the row in place"),
        ("nan", 500, "of bender left a logit of nan"),
        ("inf", 500, "of bender left a logit of inf"),
        ("ban all", 500, "of bender left no token to sample"),
    ],
)
def test_a_fault_ends_only_its_own_request(engine, how, status, message):
    plain = request(random_prompt(5), max_tokens=4, seed=1, logprobs=2)
    [error], beside = engine.run(bent(how, logprobs=1), plain)
    assert isinstance(error, RequestError)
    assert (error.status, message in str(error)) == (status, True)
    assert [beside] == engine.run(plain)
    assert engine.core.cache.usage == 0


def test_a_fault_leaves_a_recurrent_model_s_checkpoints_right(tiny_checkpoint):
    plain = request(random_prompt(90), max_tokens=4, seed=1, logprobs=2)
    with Engine(tiny_checkpoint("qwen3_5"), plugins=["bender"]) as engine:
        engine.run(bent("raise", length=90))
        [after] = engine.run(plain)
    [fresh] = Engine(tiny_checkpoint("qwen3_5")).run(plain)
    assert after[0].cached_tokens
    assert [one.logprobs for one in after] == [one.logprobs for one in fresh]


def test_its_requests_are_not_overlapped(tiny_checkpoint):
    with Engine(tiny_checkpoint(), plugins=["bender"]) as engine:
        engine.core.enable_overlap()
        assert tokens(*engine.run(bent("count", max_tokens=5))) == [3, 4, 5, 6, 7]
