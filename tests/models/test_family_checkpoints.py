"""The forms that checkpoints of the newer families take, and live updates of their weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from hookspecs import ConfigError, RequestError
from support import random_prompt
from support.oracle import edit_config, forward, load, new_caches, reference

LOOKUP = "model.layers.1.ple.ple_embedding"
TABLE = f"{LOOKUP}.ngram_embedding"
UPDATED = ["qwen3_moe", "qwen3_5", "gemma4", "qwen4_exp", "gpt_oss", "mixtral"]
LATER = ["qwen3_5_moe", "qwen3_next", "gemma3", "phi3", "glm4_moe", "lfm2"]
FP8 = torch.float8_e4m3fn


@pytest.fixture
def copy_of(tiny_checkpoint, tmp_path):
    return lambda *family, **config: shutil.copytree(
        tiny_checkpoint(*family, **config), tmp_path / "model", dirs_exist_ok=True
    )


def tensors_of(folder):
    return {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}


def store(folder, tensors):
    kept = {name: t.clone().contiguous() for name, t in tensors.items() if t is not None}
    save_file(kept, folder / "model.safetensors")
    return folder


def logits(model):
    return forward(model, new_caches(model), (random_prompt(40), 0, [0, 1]))


def logits_of(folder):
    return logits(load(folder))


def multimodal(tensors):
    return {name.replace("model.", "model.language_model.", 1): t for name, t in tensors.items()}


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "qwen4_exp"])
def test_multimodal_checkpoints_load_without_their_other_towers(copy_of, family):
    folder = copy_of(family)
    expected = logits_of(folder)
    text = json.loads((folder / "config.json").read_text())
    unused = ["mtp.fc.weight", "model.visual.pos_embed.weight", "model.audio_tower.a.weight"]
    if family == "gemma4":
        del text["per_layer_config"]
        text["global_head_dim"] = 64
        unused.append("model.language_model.layers.5.self_attn.k_proj.weight")
    config = {"model_type": family, "text_config": text, "vision_config": {"hidden_size": 8}}
    (folder / "config.json").write_text(json.dumps(config))
    store(folder, multimodal(tensors_of(folder)) | dict.fromkeys(unused, torch.ones(3)))
    assert torch.equal(logits_of(folder), expected)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen4_exp"])
def test_experts_and_tables_may_be_stored_fused(copy_of, family):
    folder = copy_of(family)
    expected, fused = logits_of(folder), reference(folder).state_dict()
    assert "model.layers.0.mlp.experts.gate_up_proj" in fused.keys() - tensors_of(folder).keys()
    assert torch.equal(logits_of(store(folder, dict(fused))), expected)


def without_table(folder):
    tensors = tensors_of(folder)
    return tensors, torch.cat([tensors.pop(f"{TABLE}.shard_{k}.weight") for k in range(4)])


def shards(table, count=12):
    """So many that their numeric order is not the alphabet's."""
    return {f"{TABLE}.shard_{k}.weight": rows for k, rows in enumerate(table.chunk(count))}


@pytest.mark.parametrize("scales", ["one", "scalar", "rows", "column"])
def test_an_fp8_table_equals_its_dequantised_form(copy_of, scales):
    folder = copy_of("qwen4_exp")
    tensors, table = without_table(folder)
    shape = {"one": (1,), "scalar": (), "rows": (len(table),), "column": (len(table), 1)}[scales]
    scale = torch.rand(shape, generator=torch.Generator().manual_seed(0)) / 10 + 0.05
    small = (table / scale.view(-1, 1)).to(FP8)
    store(folder, tensors | {f"{TABLE}.weight": small.float() * scale.view(-1, 1)})
    expected = logits_of(folder)
    store(folder, tensors | shards(small) | {f"{TABLE}.weight_scale": scale})
    edit_config(folder, quantization_config={"quant_method": "fp8"})
    assert torch.equal(logits_of(folder), expected)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({f"{TABLE}.weight_scale": None}, "lacks the tensor .*weight_scale"),
        ({f"{TABLE}.weight_scale": torch.ones(7)}, r"weight_scale has shape \(7,\)"),
        ({f"{TABLE}.shard_0.weight": None}, "lacks the tensor .*shard_0"),
        ({f"{TABLE}.shard_10.weight": None}, "lacks the tensor .*shard_10"),
        ({f"{TABLE}.shard_11.weight": None}, "lacks the tensor .*shard_11"),
        ({f"{TABLE}.shard_12.weight": torch.ones(8, 16).to(FP8)}, "shard_12.weight has no place"),
        ({f"{TABLE}.shard_3.weight": torch.ones(1408, 16)}, "shard_3.weight is float32"),
        ({f"{LOOKUP}.ngram_heads_offsets": torch.arange(16)}, "offsets does not hold the values"),
        ({f"{LOOKUP}.layer_multipliers": torch.ones(3)}, "layer_multipliers is float32, not int64"),
        ({"lm_head.weight": torch.ones(259, 64).to(FP8)}, "lm_head.weight is float8_e4m3fn"),
        ({"model.layers.2.mlp.experts.3.up_proj.weight": None}, "lacks .*experts.3.up_proj"),
        ({"model.layers.2.mlp.experts.down_proj": torch.ones(4, 32, 64)}, "down_proj has shape"),
        ({"model.layers.2.mlp.experts.down_proj": torch.ones(4, 64, 32)}, "0.down_proj.* no place"),
        ({"model.language_model.embed_tokens.weight": torch.ones(259, 64)}, "has both"),
    ],
)
@pytest.mark.slow_after(4)
def test_broken_tensors_are_refused_by_name(copy_of, changes, named):
    folder = copy_of("qwen4_exp")
    tensors, table = without_table(folder)
    tensors |= shards(table.to(FP8)) | {f"{TABLE}.weight_scale": torch.ones(1)}
    with pytest.raises(ConfigError, match=named):
        load(store(folder, tensors | changes))


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "fp8"}}, r"quantized \(fp8\)"),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 4}, "layer_types"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
        ("qwen3_5", {"rope_parameters": {"rope_type": "dynamic"}}, "dynamic"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "linear_num_key_heads"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 5}, "num_kv_shared_layers"),
        ("gemma4", {"num_kv_shared_layers": 0}, "lacks the tensor model.layers.4.self_attn.k_"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 4}}}, "sliding_window"),
        ("gemma4", {"enable_moe_block": True}, "enable_moe_block"),
        ("qwen4_exp", {"indexer_kv_heads": 2}, "indexer_kv_heads"),
        (
            "gemma4",
            {"vocab_size_per_layer_input": 2**31 - 1, "hidden_size_per_layer_input": 256},
            "embed_tokens_per_layer.weight has shape",
        ),
        ("qwen3_next", {"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("glm4_moe", {"n_group": 3}, "n_group"),
        ("gpt_oss", {"num_experts_per_tok": 5}, "num_local_experts"),
        ("lfm2", {"layer_types": ["conv"] * 4}, "no full_attention"),
        ("phi3", {"rope_parameters": {"rope_type": "longrope"}}, "long_factor need 16 entries"),
        ("qwen4_exp", {"eos_token_id": None}, "eos_token_id"),
        ("qwen4_exp", {"quantization_config": {"quant_method": "awq"}}, r"quantized \(awq\)"),
    ],
)
@pytest.mark.slow_after(5)
def test_options_that_would_run_wrongly_are_refused(copy_of, family, changes, named):
    folder = copy_of(family)
    edit_config(folder, **changes)
    with pytest.raises(ConfigError, match=named):
        load(folder)


@pytest.mark.parametrize(
    "family", [*UPDATED, *(pytest.param(one, marks=pytest.mark.slow) for one in LATER)]
)
@pytest.mark.parametrize("source", ["folder", "trainer"])
@pytest.mark.slow_after(3)
def test_a_live_update_equals_a_fresh_start(tiny_checkpoint, family, source):
    model = load(tiny_checkpoint(family))
    weights = model.weights
    before, newer = logits(model), tiny_checkpoint(family, 1)
    assert weights.weight_shapes == {name: t.shape for name, t in tensors_of(newer).items()}
    update = weights.new_update()
    if source == "folder":
        update.add_folder(newer)
    else:
        for name, tensor in multimodal(reference(newer).state_dict()).items():
            update.add(name, tensor)
    update.load()
    fresh = load(newer)
    assert torch.equal(logits(model), logits(fresh))
    assert not torch.equal(logits(model), before)
    assert weights.digest() == fresh.weights.digest()


@pytest.mark.parametrize(
    ("name", "tensor", "named"),
    [
        ("model.layers.0.mlp.experts.gate_up_proj", torch.ones(4, 32, 64), r"is \(4, 64, 64\)"),
        (f"{LOOKUP}.ngram_heads_vocab_sizes", torch.arange(16), "does not hold the values"),
        (f"{TABLE}.shard_0.weight", torch.ones(4224, 16).to(FP8), "must be float32"),
        ("model.layers.0.linear_attn.a_log", torch.ones(4), "did you mean .*A_log"),
    ],
)
def test_a_wrong_update_is_refused(tiny_checkpoint, name, tensor, named):
    with pytest.raises(RequestError, match=named):
        load(tiny_checkpoint("qwen4_exp")).weights.new_update().add(name, tensor)


def test_a_model_that_is_too_large_is_refused_with_its_size(copy_of, monkeypatch):
    monkeypatch.setattr("host.common.machine.free_memory", lambda: 1000)
    with pytest.raises(ConfigError, match=r"the model needs .* GiB"):
        load(copy_of("gemma4"))
