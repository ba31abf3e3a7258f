"""The host's side of `host_pooler`, on decoders."""

import pytest
import torch
from transformers import AutoModel

from hookspecs import ConfigError, RequestError
from host.runtime.validate import Validator
from support import Engine, random_prompt, request

pytestmark = pytest.mark.usefixtures("samples")

PROMPTS = [random_prompt(length) for length in (70, 1, 33, 64)]


def pooled(engine, *prompts, **fields):
    requests = (request(one, pooling="probe", max_tokens=0, **fields) for one in prompts)
    return [output for [output] in engine.run(*requests)]


@pytest.mark.slow_after(4)
@pytest.mark.parametrize("rows", ["last", "all"])
@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma4", "qwen4_exp", "gpt2"])
def test_a_pooler_gets_the_rows_after_the_final_norm(tiny_checkpoint, family, rows):
    folder = tiny_checkpoint(family)
    model, which = AutoModel.from_pretrained(folder), slice(-1 if rows == "last" else 0, None)
    with Engine(folder, ["probe"], probe_rows=rows, max_num_batched_tokens=48) as engine:
        first, again = pooled(engine, *PROMPTS), pooled(engine, *PROMPTS)
    for prompt, output in zip(PROMPTS, first, strict=True):
        expected = model(torch.tensor([prompt])).last_hidden_state[0, which].flatten()
        torch.testing.assert_close(torch.tensor(output.pooled), expected, atol=2e-3, rtol=0)
        assert (output.token_ids, output.finish_reason) == ([], "length")
    assert (again[0].cached_tokens >= 64) == (rows == "last")
    if family != "gpt2":  # The fallback is not batch-invariant.
        assert [one.pooled for one in again] == [one.pooled for one in first]


def test_preemption_changes_no_bit_of_the_rows(tiny_checkpoint):
    options = {"probe_rows": "all", "max_num_batched_tokens": 16, "kv_cache_tokens": 96}
    with Engine(tiny_checkpoint(), ["probe"], **options) as engine:
        engine.core.add(0, request(PROMPTS[0], pooling="probe", max_tokens=0, priority=1))
        engine.core.step()
        engine.core.add(1, request(PROMPTS[2], max_tokens=2))
        [preempted], _ = engine.finish(2)
        assert b"num_preemptions_total 1.0" in engine.metrics.render()
        assert preempted.pooled == pooled(engine, PROMPTS[0])[0].pooled


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("refuse", 403, "not this one"),
        ("raise", 500, "plugin probe failed in its pooler: KeyError"),
        ("matrix", 500, "must return a float32 vector"),
        ("list", 500, "plugin probe failed in its pooler"),
    ],
)
def test_a_pooler_s_fault_fails_only_its_request(tiny_checkpoint, fault, status, message):
    sound = [request(PROMPTS[2], pooling="probe", max_tokens=0), request([5], max_tokens=3, seed=1)]
    faulty = request([5, 6], pooling="probe", max_tokens=0, extensions={"fault": fault})
    with Engine(tiny_checkpoint(), ["probe"], enable_prefix_caching=False) as engine:
        [error], *others = engine.run(faulty, *sound)
        assert others == [engine.run(one)[0] for one in sound]
    assert error.status == status and message in str(error)


def test_a_pooler_must_say_which_rows_it_reads(tiny_checkpoint):
    with pytest.raises(ConfigError, match='plugin probe: its Pooler needs rows, either "last"'):
        Engine(tiny_checkpoint(), ["probe"], probe_rows="first")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "cannot generate text; use /v1/embeddings"),
        ({"pooling": "mine", "prompt_logprobs": 0}, "cannot generate text"),
        ({"pooling": "other"}, "no plugin 'other' has a pooler here"),
        ({"pooling": "mine", "token_type_ids": [0]}, "needs one for each token"),
    ],
)
def test_what_an_encoder_cannot_do_never_reaches_the_engine(fields, message):
    validator = Validator(9, 2, poolers={"mine"}, generates=False)
    assert validator.validate(request([1, 2], pooling="mine")).sampling.max_tokens == 0
    with pytest.raises(RequestError, match=message):
        validator.validate(request([1, 2], **fields))
