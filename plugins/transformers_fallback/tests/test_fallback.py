"""Architectures with no native code, which run through transformers' own."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

from hookhost_transformers_fallback.config import fallback_config
from hookspecs import ConfigError
from hookspecs.model_files import read_json
from host.common.model_source import find_model
from support import Engine, random_prompt
from support.oracle import edit_config, reference, worst_error

FORCED = ["transformers_fallback"]
ARCHITECTURES = {
    "gpt2": {"tie_word_embeddings": True, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"head_dim": 16},
    "gemma3_text": {  # Windows, a scaled table, and logits that are capped after the head.
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 16,
        "final_logit_softcapping": 5.0,
        "tie_word_embeddings": True,
    },
    "mixtral": {},
}


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_tiny_models_match_transformers(tiny_checkpoint, model_type):
    folder = tiny_checkpoint(model_type, **ARCHITECTURES[model_type])
    model = reference(folder)
    for ops in "native", "reference":
        engine = Engine(folder, FORCED, dtype="float32", ops=ops, max_num_batched_tokens=50)
        assert worst_error(engine, model, [random_prompt(n) for n in (1, 33, 70)], 4) < 0.002


@pytest.mark.slow
def test_the_real_gpt2_matches_transformers():
    folder = find_model("openai-community/gpt2")
    tokens = AutoTokenizer.from_pretrained(folder).encode(Path(json.__file__).read_text()[:900])
    prompts = [tokens[:1], tokens[100:133], tokens[:100]]
    assert len(prompts[-1]) == 100
    engine = Engine(folder, max_num_batched_tokens=64, kv_cache_tokens=1024)
    assert worst_error(engine, reference(folder), prompts, 4) < 0.002


@pytest.mark.parametrize(
    ("model_type", "config", "reason"),
    [
        ("lfm2", {}, "it has conv layers"),
        ("gpt_oss", {}, "its attention takes s_aux"),
        ("gemma2", {}, "its attention takes softcap"),
        ("bloom", {}, "its attention cannot be replaced"),
    ],
)
def test_what_it_would_run_wrongly_is_refused_from_its_config(
    tiny_checkpoint, model_type, config, reason
):
    with pytest.raises(ConfigError, match=f"'{model_type}' is not supported.*{reason}"):
        fallback_config(read_json(tiny_checkpoint(model_type, **config) / "config.json"))


def test_the_trial_finds_a_hybrid_that_its_config_does_not_give_away(tiny_checkpoint, monkeypatch):
    def with_previous_token(self, x):
        earlier = x.roll(1, dims=1)
        earlier[:, 0] = 0
        return plain(self, x + earlier)

    plain = GPT2MLP.forward
    monkeypatch.setattr(GPT2MLP, "forward", with_previous_token)
    with pytest.raises(ConfigError, match=r"'gpt2' is not supported.*in a trial"):
        Engine(tiny_checkpoint("gpt2", **ARCHITECTURES["gpt2"]))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"n_layer": 5}, "lacks the tensor transformer.h.4"),
        ({"n_layer": 3}, "transformer.h.3.* has no place"),
        ({"n_inner": 100}, "c_fc.weight has shape"),
    ],
)
def test_its_tensors_are_checked_too(tiny_checkpoint, tmp_path, changes, named):
    folder = shutil.copytree(tiny_checkpoint("gpt2", **ARCHITECTURES["gpt2"]), tmp_path / "model")
    edit_config(folder, **changes)
    with pytest.raises(ConfigError, match=named):
        Engine(folder)


def test_longrope_is_served_only_within_its_original_context(tiny_checkpoint):
    factors = {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    folder = tiny_checkpoint(
        "phi3", head_dim=16, rope_parameters=rope, original_max_position_embeddings=64
    )
    engine = Engine(folder, FORCED)
    assert engine.worker.config.max_model_len == 64
    assert worst_error(engine, reference(folder), [random_prompt(60)], 4) < 0.002
