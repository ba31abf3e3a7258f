"""Each tensor type against the gguf package, and each family against its safetensors."""

import gguf
import numpy as np
import pytest
import torch

from hookhost_gguf import checkpoint
from hookhost_gguf.blocks import LAYOUTS
from hookhost_gguf.checkpoint import GGUFCheckpoint
from hookhost_gguf.index import read_index
from hookspecs import ConfigError
from hookspecs.model_files import read_json
from hookspecs.models import RopeParameters
from hookspecs.testing import make_request as request
from hookspecs.testing import random_prompt
from host.models.rope import rope_table
from host.ops.quantized import require_sound

Engine = pytest.importorskip("support", reason="it needs the helpers of a clone").Engine
oracle = pytest.importorskip("support.oracle")

GEMMA4_MOE = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
MODELS = [
    ("llama", {}),
    ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    ("mistral", {}),
    ("qwen2", {}),
    ("qwen3", {}),
    ("qwen3_moe", {"norm_topk_prob": True}),
    ("qwen3_5", {"linear_num_value_heads": 6}),
    ("qwen4_exp", {}),
    ("gemma4", {}),
    ("gemma4", GEMMA4_MOE),
]
each_model = pytest.mark.parametrize(("family", "config"), MODELS)


def tensors(folder):
    return GGUFCheckpoint(read_index(folder))


def random_blocks(kind, rows=7):
    """Random bytes with finite values, and those values."""
    kind = gguf.GGMLQuantizationType[kind]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    count = rows * 512 // weights
    blocks = np.random.default_rng(0).integers(0, 256, (3 * count, size), np.uint8)
    with np.errstate(all="ignore"):
        finite = np.isfinite(gguf.dequantize(blocks, kind)).all(1)
    data = blocks[finite][:count].reshape(rows, -1)
    return data, torch.from_numpy(gguf.dequantize(data, kind))


@pytest.mark.parametrize("kind", [*LAYOUTS, "Q2_K", "IQ2_XS", "IQ3_S", "TQ2_0"])
def test_a_type_keeps_its_exact_values(kind, draft, source, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(checkpoint, "CHUNK_WEIGHTS", 3 * 512)
    model, (data, expected) = draft(), random_blocks(kind)
    model.tensors["blk.0.ffn_up.weight"] = kind, data
    read = tensors(source(model.write(tmp_path / "m.gguf")))
    values = read.read(name := "model.layers.0.mlp.up_proj.weight")
    if kind in LAYOUTS:
        require_sound(values)
        assert read.stored[name].packed_bytes == data.size and not caplog.messages
        values = values.dequantize()
    else:
        [line] = caplog.messages
        assert kind in line and "GiB in float32" in line
    assert torch.equal(values, expected)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("F32", "float32"), ("F16", "float16"), ("BF16", "bfloat16")]
)
def test_floats_keep_their_type(kind, dtype, draft, source, tmp_path):
    model = draft()
    folder = source(model.write(tmp_path / "m.gguf", kind))
    expected = torch.tensor(model.tensors["output.weight"]).to(getattr(torch, dtype))
    assert read_json(folder / "config.json")["dtype"] == dtype
    torch.testing.assert_close(tensors(folder).read("lm_head.weight"), expected, rtol=0, atol=0)


@each_model
def test_a_family_matches_transformers(family, config, draft, source, tmp_path):
    model = draft(family, **config)
    with Engine(source(model.write(tmp_path / "m.gguf")), ["gguf"]) as engine:
        assert (
            oracle.worst_error(engine, oracle.reference(model.folder), [random_prompt(40)], 2)
            < 1e-3
        )


@each_model
def test_fused_and_packed_tensors_match_plain_ones(family, config, draft, source, tmp_path):
    model, q8 = draft(family, **config), gguf.GGMLQuantizationType.Q8_0
    packed = draft(family, **config)
    for name, values in model.tensors.items():
        if values.ndim > 1 and values.shape[-1] % 32 == 0:
            model.tensors[name] = gguf.dequantize(gguf.quantize(values, q8), q8)
    packed.fuse("attn_qkv_gate", "attn_qkv", "attn_gate")
    packed.fuse("attn_qkv", "attn_q", "attn_k", "attn_v")
    packed.fuse("ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    packed.fuse("hc_ffn_down_inject", "hc_ffn_down", "hc_ffn_inject")
    packed.fuse("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1)
    expected = tensors(source(model.write(tmp_path / "plain.gguf")))
    found = tensors(source(packed.write(tmp_path / "packed.gguf", "Q8_0")))
    assert found.stored.keys() == expected.stored.keys()
    for name, stored in found.stored.items():
        values = found.read(name).dequantize() if stored.packed_bytes else found.read(name)
        assert torch.equal(values, expected.read(name)), name


@pytest.mark.parametrize(
    ("factor", "low", "high", "context"), [(32, 1, 4, 8192), (8, 1, 6, 64), (16, 1, 1, 8192)]
)
def test_rope_freqs_become_llama3_scaling(factor, low, high, context, draft, source, tmp_path):
    model, speeds = draft(), 1e4 ** -(np.arange(16) / 16)
    kept = ((speeds * context / (2 * np.pi) - low) / max(high - low, 1e-9)).clip(0, 1)
    model.tensors["rope_freqs.weight"] = np.float32(1 / (kept + (1 - kept) / factor))
    found = read_json(source(model.write(tmp_path / "m.gguf")) / "config.json")["rope_parameters"]
    expected = RopeParameters("llama3", None, 1e4, None, factor, low, high, context)
    tables = (rope_table(one, 0, 32, 256) for one in (RopeParameters(**found), expected))
    torch.testing.assert_close(*tables, rtol=0, atol=1e-4)


def test_linear_scaling_applies_and_draft_blocks_are_skipped(draft, source, tmp_path):
    model = draft()
    model.own |= {"rope.scaling.factor": 2.0, "nextn_predict_layers": 1}
    folder = source(model.write(tmp_path / "m.gguf"))
    config = read_json(folder / "config.json")
    assert config["rope_parameters"] == {"rope_type": "linear", "factor": 2, "rope_theta": 1e4}
    assert config["num_hidden_layers"] == 3
    assert not any(".3." in name for name in tensors(folder).stored)


@pytest.mark.parametrize("kind", ["Q8_0", "F32"])
def test_a_large_table_is_read_in_shards_and_gives_the_same_bits(
    kind, draft, source, tmp_path, monkeypatch
):
    def answer():
        with Engine(folder := source(path), ["gguf"]) as engine:
            outputs = engine.run(request(random_prompt(40), max_tokens=0, prompt_logprobs=0))
        return outputs, sum(".shard_" in name for name in tensors(folder).stored)

    path = draft("gemma4", hidden_size_per_layer_input=16).write(tmp_path / "m.gguf", kind)
    whole, _ = answer()
    monkeypatch.setattr("hookhost_gguf.tensors.SHARD_WEIGHTS", 96 * 100)
    assert answer() == (whole, 3)


def test_a_file_that_shrinks_while_loading_is_named(draft, source, tmp_path):
    read = tensors(source(path := draft().write(tmp_path / "m.gguf")))
    path.write_bytes(b"")
    with pytest.raises(ConfigError, match=r"m\.gguf was truncated"):
        read.read("lm_head.weight")
