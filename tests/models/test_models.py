"""Our models against transformers in float32, and checkpoints that must be refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from hookspecs import ConfigError
from host.common.model_source import find_model
from support import REAL_MODEL, Engine, random_prompt
from support.oracle import edit_config, reference, worst_error

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "llama3 rope": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 500_000.0}}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "biases, tied": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "odd shapes": ("llama", {"hidden_size": 60, "intermediate_size": 77, "head_dim": 10}),
    "listed windows": ("mistral", {"layer_types": ["full_attention", "sliding_attention"] * 2}),
    "no window": ("mistral", {"sliding_window": None}),
    "upper windows": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 2},
    ),
    "qwen3 biases": ("qwen3", {"attention_bias": True}),
}


@pytest.mark.parametrize("ops", ["native", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow_after(8)
def test_tiny_models_match_transformers(tiny_checkpoint, variant, ops):
    family, config = VARIANTS[variant]
    folder = tiny_checkpoint(family, **config)
    engine = Engine(folder, dtype="float32", ops=ops, max_num_batched_tokens=100)
    prompts = [random_prompt(length) for length in (1, 2, 17, 32, 33, 300)]
    assert worst_error(engine, reference(folder), prompts) < 0.002


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_weights_are_rounded_and_nothing_else(tiny_checkpoint, dtype):
    folder = tiny_checkpoint()
    model = reference(folder)
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data = weight.data.to(getattr(torch, dtype)).float()
    assert worst_error(Engine(folder, dtype=dtype), model, [random_prompt(200)]) < 0.03


@pytest.mark.slow
def test_the_real_model_matches_transformers():
    folder = find_model(REAL_MODEL)
    text = Path(json.decoder.__file__).read_text() + Path(json.__file__).read_text()
    tokens = AutoTokenizer.from_pretrained(folder).encode(text)
    prompts = [tokens[:1], tokens[100:133], random_prompt(200, vocab=49152), tokens[-2000:]]
    assert len(prompts[-1]) == 2000
    assert worst_error(Engine(folder), reference(folder), prompts) < 0.03


@pytest.fixture
def folder(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint(), tmp_path / "a model")


def test_shards_load_and_a_missing_one_is_named(folder):
    model = reference(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="200KB")
    shards = sorted(folder.glob("*.safetensors"))
    assert len(shards) > 2
    assert worst_error(Engine(folder), model, [random_prompt(20)]) < 0.002
    shards[1].unlink()
    with pytest.raises(ConfigError, match=shards[1].name):
        find_model(str(folder))


def test_the_older_spelling_of_rope_settings_is_read(folder):
    edit_config(folder, rope_parameters=None, rope_theta=500_000, rope_scaling=LLAMA3)
    model = reference(folder)
    assert model.config.rope_parameters["rope_type"] == "llama3"
    assert worst_error(Engine(folder), model, [random_prompt(100)]) < 0.002


def test_a_head_of_its_own_wins_over_a_config_that_says_tied(folder):
    model = reference(folder)
    edit_config(folder, tie_word_embeddings=True)
    assert worst_error(Engine(folder), model, [random_prompt(20)]) < 0.002


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "unheard_of"}, "'unheard_of' is not supported"),
        ({"model_type": "Lama"}, r"did you mean llama\?"),
        ({"model_type": None}, "model_type: this field is required"),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "layer_types has fewer"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "dynamic"),
        ({"hidden_size": "big"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"intermediate_size": 100}, r"gate_proj.weight has shape \(128, 64\)"),
        ({"num_hidden_layers": 5}, "lacks the tensor model.layers.4"),
        ({"num_hidden_layers": 3}, "model.layers.3.* has no place"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(folder, changes, named):
    edit_config(folder, **changes)
    with pytest.raises(ConfigError, match=named):
        Engine(folder)


def test_broken_weights_are_refused(folder):
    path = folder / "model.safetensors"
    weights = load_file(path)
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    save_file(weights | {"lm_head.weight": weights["lm_head.weight"].to(torch.int8)}, path)
    with pytest.raises(ConfigError, match=r"lm_head\.weight is int8"):
        Engine(folder)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ConfigError, match=r"cannot read .*model\.safetensors"):
        Engine(folder)


def test_sizes_shrink_to_fit_or_are_refused(folder):
    assert Engine(folder, kv_cache_tokens=100).worker.config.max_model_len == 100
    with pytest.raises(ConfigError, match="4096 positions"):
        Engine(folder, max_model_len=5000)
    with pytest.raises(ConfigError, match=r"KV cache of .* GiB are free"):
        Engine(folder, kv_cache_tokens=2**31 - 1)
