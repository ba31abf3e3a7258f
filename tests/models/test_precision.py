"""Whole models under `--precision fast` and `--kv-cache-dtype int8`. See test_invariance.py too."""

import logging

import pytest

from hookspecs import ConfigError
from host.ops import native
from support import Engine, random_prompt
from support.families import families
from support.oracle import logprobs

FAST, NARROW, INT8 = {"precision": "fast"}, {"kv_cache_dtype": "int8"}, {"quantization": "int8"}


@pytest.fixture(autouse=True)
def paying(monkeypatch):
    monkeypatch.setattr(native, "INT16_VARIANTS", native.variants())


@pytest.mark.parametrize("family", families("llama", "qwen3_moe"))
def test_every_family_is_rounded_and_no_more(tiny_checkpoint, family):
    folder, prompts = tiny_checkpoint(family), [random_prompt(100)]
    exact = logprobs(folder, prompts, dtype="bfloat16")
    for options, bound in (FAST, 0.002), (NARROW, 0.05):
        rounded = logprobs(folder, prompts, dtype="bfloat16", **options)
        assert 0 < (exact - rounded).abs().median() < bound * exact.std()


def test_with_quantized_weights_fast_moves_logprobs_less_than_they_do(tiny_checkpoint):
    folder, prompts = tiny_checkpoint(), [random_prompt(100)]
    exact, int8, fast = (
        logprobs(folder, prompts, dtype="bfloat16", **one) for one in ({}, INT8, INT8 | FAST)
    )
    assert 0 < (fast - int8).abs().mean() < (int8 - exact).abs().mean()


def test_each_is_part_of_the_fingerprint(tiny_checkpoint):
    modes = {}, FAST, NARROW, FAST | NARROW, INT8, FAST | INT8
    engines = [Engine(tiny_checkpoint(), dtype="bfloat16", **mode) for mode in modes]
    assert len({engine.executor.fingerprint for engine in engines}) == len(modes)


@pytest.mark.parametrize(
    ("options", "pays", "reason"),
    [
        ({"dtype": "bfloat16"}, False, "nothing faster on this processor"),
        ({"dtype": "bfloat16", "ops": "reference"}, True, "nothing faster on this processor"),
        ({"dtype": "float32"}, True, "the model is in float32"),
    ],
)
def test_where_nothing_pays_fast_is_the_default_and_says_so(
    tiny_checkpoint, caplog, monkeypatch, options, pays, reason
):
    monkeypatch.setattr(native, "INT16_VARIANTS", native.variants() * pays)
    with caplog.at_level(logging.INFO):
        fast, plain = (Engine(tiny_checkpoint(), **options, **mode) for mode in (FAST, {}))
    assert fast.executor.fingerprint == plain.executor.fingerprint
    assert "--precision fast changes nothing" in caplog.text and reason in caplog.text


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"ops": "reference"}, "--kv-cache-dtype needs the CPU's native kernels"),
        ({"dtype": "float32"}, "add --dtype bfloat16"),
    ],
)
def test_an_int8_cache_is_refused_where_it_cannot_be_had(tiny_checkpoint, options, problem):
    with pytest.raises(ConfigError, match=problem):
        Engine(tiny_checkpoint(), **NARROW, **options)
