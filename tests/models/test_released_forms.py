"""Configs and checkpoints with the traits of released ones: wrappers, defaults and draft heads."""

import json

import pytest
import torch

from hookspecs import ConfigError
from hookspecs.testing import tiny
from support import Engine, random_prompt, request
from support.oracle import edit_config, worst_error
from support.released import build_released, change_tensors

TEXT = {
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "eos_token_id": 2,
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2}
YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 8,
    "first_k_dense_replace": 1,
    "n_group": 2,
    "topk_group": 1,
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
DRAFT_HEAD = {"model.layers.2.eh_proj.weight": torch.ones(64, 128)}


def plain(model_type, **fields):
    return {"model_type": model_type, **TEXT, **fields}


def wrapped(model_type, text, **fields):
    return {"model_type": model_type, "text_config": text, "vision_config": TOWER, **fields}


CONFIGS = {
    "gemma3": wrapped(
        "gemma3",
        plain("gemma3_text", sliding_window=16, sliding_window_pattern=2)
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4_unified": wrapped(
        "gemma4_unified",
        plain("gemma4_unified_text", global_head_dim=32, attention_k_eq_v=True, sliding_window=16),
        vision_config={"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4},
    ),
    "mistral3": wrapped(
        "mistral3", plain("mistral", sliding_window=None), tie_word_embeddings=False
    ),
    "ministral3": wrapped(
        "mistral3",
        plain("ministral3", max_position_embeddings=256)
        | {"rope_parameters": YARN | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.5}},
    ),
    "qwen3_vl": wrapped(
        "qwen3_vl",
        plain("qwen3_vl_text", rope_scaling={"rope_type": "default", "mrope_section": [4, 2, 2]}),
        vision_config=TOWER | {"depth": 1, "num_heads": 2, "deepstack_visual_indexes": [0]},
    ),
    "glm4_moe": plain("glm4_moe", **tiny.GLM4_MOE, attention_bias=True, num_nextn_predict_layers=1),
    "deepseek_v3": plain("deepseek_v3", **tiny.GLM4_MOE, **LATENT, num_nextn_predict_layers=1),
    "lfm2": plain("lfm2", full_attn_idxs=[1], block_ff_dim=100, block_multiple_of=32, norm_eps=0.1)
    | {"tie_embedding": False},
}
SLOW = {"gemma4_unified", "mistral3", "qwen3_vl", "lfm2"}


def error_of(folder, model, length=70, **options):
    engine = Engine(folder, max_num_batched_tokens=50, **options)
    return engine, worst_error(engine, model, [random_prompt(length)], 3)


@pytest.mark.parametrize(
    "name", [pytest.param(one, marks=[pytest.mark.slow] * (one in SLOW)) for one in CONFIGS]
)
def test_it_matches_transformers(tmp_path, name):
    model = build_released(raw := CONFIGS[name], tmp_path)
    if "num_nextn_predict_layers" in raw:
        change_tensors(tmp_path, lambda tensors: tensors | DRAFT_HEAD)
    engine, error = error_of(tmp_path, model)
    assert error < 0.002
    assert (engine.worker.family.plugin == "transformers_fallback") == (name == "deepseek_v3")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4_unified", "mistral3", "qwen3_vl"])
def test_a_text_side_keeps_its_bits_batched_chunked_and_cached(tmp_path, name):
    build_released(CONFIGS[name], tmp_path)
    asked = [request(random_prompt(n), max_tokens=8, seed=n, logprobs=3) for n in (70, 1, 45)]
    alone = Engine(tmp_path, enable_prefix_caching=False)
    expected = [[output.logprobs for output in alone.run(one)[0]] for one in asked]
    engine = Engine(tmp_path, max_num_batched_tokens=19)
    for cached in 0, 64:
        found = engine.run(*asked)
        assert [[output.logprobs for output in outputs] for outputs in found] == expected
        assert found[0][0].cached_tokens == cached


def test_another_text_model_in_mistral3_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(wrapped("mistral3", plain("mistral4"))))
    with pytest.raises(ConfigError, match="'mistral4' is not supported"):
        Engine(tmp_path, load_format="dummy")


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"truncate": False, "beta_fast": 4, "beta_slow": 0.5},
        {"mscale": 2.0, "mscale_all_dim": 0.5},
        {"attention_factor": 0.7},
    ],
    ids=lambda fields: ",".join(fields),
)
def test_yarn_stretches_the_context(tmp_path, fields):
    raw = plain("qwen3", max_position_embeddings=40, rope_scaling=YARN | fields)
    engine, error = error_of(tmp_path, build_released(raw, tmp_path))
    assert error < 0.002
    assert engine.worker.config.max_model_len == 8 * 32


@pytest.mark.slow
def test_the_fallback_stretches_it_too(tmp_path):
    raw = plain("granite", max_position_embeddings=40, rope_scaling=YARN)
    engine, error = error_of(tmp_path, build_released(raw, tmp_path))
    assert error < 0.002
    assert engine.worker.config.max_model_len == 8 * 32


def test_the_context_length_picks_longrope_s_factors(tmp_path):
    factors = {"short_factor": [1, 1, 1.1, 1.2, 1.3, 1.4], "long_factor": [1, 2, 3, 5, 8, 13]}
    raw = plain("phi3", partial_rotary_factor=0.75, rope_scaling={"type": "longrope", **factors})
    raw |= {"max_position_embeddings": 512, "original_max_position_embeddings": 64}
    model = build_released(raw, tmp_path)
    long, error = error_of(tmp_path, model, 70)
    assert error < 0.002
    assert long.worker.config.max_model_len == 512
    short, error = error_of(tmp_path, model, 60, max_model_len=64)
    assert error < 0.002
    assert short.executor.fingerprint != long.executor.fingerprint
    edit_config(tmp_path, rope_scaling={"type": "su", **factors})
    assert error_of(tmp_path, model, 70)[1] < 0.002
