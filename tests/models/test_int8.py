"""Whole models under `--quantization int8`. Their bits are in test_invariance.py."""

import json
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoTokenizer

from hookspecs import ConfigError
from host.common.model_source import find_model
from support import REAL_MODEL, Engine, random_prompt
from support.families import FIRST, families
from support.oracle import load, logprobs, reference


def divergence(expected, found):
    """The mean KL of each prompt."""
    return (expected.exp() * (expected - found)).sum(-1).mean(-1)


@pytest.mark.slow
def test_the_real_model_stays_close_to_float32_on_prose_and_code():
    folder = find_model(REAL_MODEL)
    texts = [topics["objects"], Path(json.decoder.__file__).read_text()]
    prompts = [ids[:256] for ids in AutoTokenizer.from_pretrained(folder)(texts).input_ids]
    with torch.inference_mode():
        expected = reference(folder)(torch.tensor(prompts)).logits.log_softmax(-1)
    found = divergence(expected, logprobs(folder, prompts, quantization="int8"))
    assert ((found > 1e-4) & (found <= 0.005)).all(), found
    found = divergence(expected, logprobs(folder, prompts, kv_cache_dtype="int8"))
    assert ((found > 1e-6) & (found <= 0.001)).all(), found


@pytest.mark.parametrize("family", families(*FIRST))
@pytest.mark.slow_after(2)
def test_every_family_is_rounded_and_no_more(tiny_checkpoint, family):
    folder, prompts = tiny_checkpoint(family), [random_prompt(100)]
    exact, rounded = logprobs(folder, prompts), logprobs(folder, prompts, quantization="int8")
    assert 0 < (exact - rounded).abs().median() < 0.1 * exact.std()


def test_a_matrix_that_is_stored_interleaved_is_sized_as_rounded(tiny_checkpoint):
    weights = load(tiny_checkpoint("qwen3_5"), quantization="int8").weights.places
    query = next(weight for name, weight in weights.items() if name.endswith("q_proj.weight"))
    assert query.nbytes == query.shape[0] * query.shape[1] * 34 / 32


def test_it_is_part_of_the_fingerprint(tiny_checkpoint):
    plain, rounded = (Engine(tiny_checkpoint(), quantization=q) for q in (None, "int8"))
    assert plain.executor.fingerprint != rounded.executor.fingerprint


def test_other_back_ends_refuse_it(tiny_checkpoint):
    with pytest.raises(ConfigError, match="--quantization needs the CPU's native kernels"):
        Engine(tiny_checkpoint(), quantization="int8", ops="reference")


@pytest.mark.slow
def test_the_fallback_refuses_it():
    with pytest.raises(ConfigError, match="gpt2 runs through the fallback"):
        Engine(find_model("openai-community/gpt2"), quantization="int8")
