"""The tensors that the plugin gives, without an engine."""

import json
import subprocess
import sys

import pytest
import torch

from hookspecs import ConfigError
from hookspecs.model_files import read_json
from hookspecs.testing import FakeWorker, call_hook, load_plugin
from host.ops.quantized import require_sound

DOWN = "model.layers.0.mlp.down_proj"
EXPERTS = "model.layers.0.mlp.experts"
FP8 = torch.float8_e4m3fn


def ask(folder):
    offer = {"folder": folder, "raw_config": read_json(folder / "config.json")}
    return call_hook(load_plugin("quantized"), "host_checkpoint", worker=FakeWorker(), **offer)


def check_exact(pair, **config):
    checkpoint = ask(pair.save(**config))
    assert checkpoint.stored.keys() == pair.plain.keys()
    for name, stored in checkpoint.stored.items():
        values = checkpoint.read(name)
        assert bool(stored.packed_bytes) == (name in pair.quantized) == (stored.file is None)
        if stored.packed_bytes:
            require_sound(values)
            values = values.dequantize()
        assert stored.shape == values.shape
        assert torch.equal(values, pair.plain[name]), name
    return checkpoint


def stack_experts(pair, interleaved=False):
    first = f"{EXPERTS}.0.down_proj.weight"
    for suffix in [name.removeprefix(first) for name in pair.tensors if name.startswith(first)]:
        gate, up, down = (
            torch.stack([pair.tensors.pop(f"{EXPERTS}.{e}.{p}.weight{suffix}") for e in range(4)])
            for p in ("gate_proj", "up_proj", "down_proj")
        )
        if gate.ndim == 1:
            gate, up, down = (one.view(4, 1, 1) for one in (gate, up, down))
        fused = torch.stack([gate, up], 2 if interleaved else 1).flatten(1, 2)
        if suffix == "_shape":
            fused = gate * torch.tensor([2, 1])
        pair.tensors[f"{EXPERTS}.gate_up_proj{suffix}"] = fused
        pair.tensors[f"{EXPERTS}.down_proj{suffix}"] = down


def test_each_scheme_gives_its_exact_weights(make_pair, scheme):
    check_exact(make_pair(scheme))


@pytest.mark.parametrize("name", ["fp8", "fp8 block", "fp8 ue8m0", "mxfp4", "w4a16"])
def test_stacked_experts_are_listed_one_by_one(make_pair, name):
    stack_experts(pair := make_pair(name, "qwen3_moe"))
    check_exact(pair)


def test_gpt_oss_interleaves_the_rows_of_gate_and_up(make_pair):
    stack_experts(pair := make_pair("mxfp4", "qwen3_moe"), interleaved=True)
    check_exact(pair, model_type="gpt_oss")


def test_a_symmetric_matrix_in_order_has_one_zero_and_no_columns(make_pair):
    checkpoint = ask(make_pair("gptq").save())
    matrix = checkpoint.read(f"{DOWN}.weight")
    assert (matrix.zeros, matrix.columns) == (8, None)
    qweight, qzeros, scales, g_idx = 64 * 128 // 2, 4 * 64 // 2, 4 * 64 * 2, 128 * 4
    assert checkpoint.stored[f"{DOWN}.weight"].packed_bytes == qweight + qzeros + scales + g_idx


def test_gptq_s_dynamic_overrides_follow_from_the_shapes(make_pair):
    pair = make_pair("gptq", only="self_attn")
    pair.quantize(f"{DOWN}.weight", **(override := {"bits": 8, "group_size": 48}))
    pair.config = pair.config | {"dynamic": {"+:.*down_proj": override, "-:.*up_proj": {}}}
    check_exact(pair)


@pytest.mark.parametrize("target", [DOWN, "re:.*down_proj$", "SomeClass"])
def test_config_groups_may_differ(make_pair, target):
    pair = make_pair("w4a16")
    pair.quantize(f"{DOWN}.weight", **(weights := {"num_bits": 8, "group_size": 64}))
    groups = pair.config["config_groups"] | {"group_1": {"targets": [target], "weights": weights}}
    pair.config = pair.config | {"config_groups": groups}
    check_exact(pair)


def test_scales_of_activations_and_of_the_cache_are_dropped(make_pair):
    pair = make_pair("fp8")
    for name in "k_scale", "v_scale", "k_proj.output_scale", "q_proj.input_scale":
        pair.tensors[f"model.layers.0.self_attn.{name}"] = torch.ones(())
    check_exact(pair)


def test_the_config_may_be_in_text_config(make_pair):
    pair = make_pair("awq")
    config = read_json((folder := pair.save()) / "config.json")
    (folder / "config.json").write_text(json.dumps({"text_config": config}))
    assert ask(folder).stored.keys() == pair.plain.keys()


def test_it_declines_what_it_need_not_convert(make_pair):
    pair = make_pair("fp8 block", only="nothing")
    table = "model.layers.1.ple.ple_embedding.ngram_embedding"
    pair.tensors[f"{table}.shard_0.weight"] = torch.ones(8, 16).to(FP8)
    pair.tensors[f"{table}.weight_scale"] = torch.ones(1)
    pair.tensors["mtp.layers.0.mlp.up_proj.weight"] = torch.ones(8, 16).to(FP8)
    assert ask(pair.save()) is None
    assert ask(pair.save_plain()) is None
    assert ask(pair.save(quantization_config={"quant_method": "bitsandbytes"})) is None


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("gptq", {"scales": None}, f"lacks the tensor {DOWN}.scales"),
        ("gptq", {"qweight": None}, f"lacks the tensor {DOWN}.qweight"),
        ("gptq", {"qweight": torch.ones(16, 64)}, "qweight is float32, not int32"),
        ("gptq", {"qweight": torch.ones(0, 64).int()}, r"qweight has shape \(0, 64\)"),
        ("gptq", {"scales": torch.ones(2, 64)}, r"scales has shape \(2, 64\).* imply \(4, 64\)"),
        ("gptq", {"qzeros": torch.ones(4, 16).int()}, r"qzeros has shape \(4, 16\)"),
        ("gptq", {"g_idx": torch.zeros(128).int()}, "g_idx of .* does not make groups of 32"),
        ("gptq", {"weight": torch.ones(64, 128)}, "both quantized and plain"),
        ("gptq act-order", {"g_idx": None}, "lacks the tensor .*g_idx"),
        ("awq", {"qzeros": None}, "lacks the tensor .*qzeros"),
        ("w4a16", {"weight_scale": None}, "lacks the tensor .*weight_scale"),
        ("w4a16", {"weight_packed": None}, "lacks the tensor .*weight_packed"),
        ("w4a16", {"weight_shape": torch.tensor([64, 64])}, "weight_packed has shape"),
        ("w4a16 act-order", {"weight_zero_point": None}, "lacks .*weight_zero_point"),
        ("w8a8", {"weight": torch.ones(64, 128)}, "weight is float32, not int8"),
        ("fp8", {"weight": torch.ones(64, 128).to(torch.float8_e5m2)}, "is float8_e5m2"),
        ("fp8 block", {"weight_scale_inv": None}, "lacks the tensor .*weight_scale_inv"),
        ("fp8 block", {"weight_scale_inv": torch.ones(1, 1)}, r"imply \(2, 4\)"),
        ("mxfp4", {"weight_scales": None}, "lacks the tensor .*weight_scales"),
    ],
)
def test_a_bad_tensor_is_named(make_pair, name, changes, named):
    pair = make_pair(name, only=DOWN)
    pair.tensors |= {f"{DOWN}.{suffix}": tensor for suffix, tensor in changes.items()}
    with pytest.raises(ConfigError, match=named):
        ask(pair.save()).read(f"{DOWN}.weight")


NVFP4 = {"num_bits": 4, "type": "float", "group_size": 16, "strategy": "tensor_group"}


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("gptq", {"bits": 5}, "bits: 5 is not supported"),
        ("gptq", {"checkpoint_format": "marlin"}, "'marlin' is not supported"),
        ("gptq", {"is_marlin_format": True}, "marlin"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("awq", {"version": "GEMV"}, "version 'GEMV' is not supported"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity"),
        ("w4a16", {"transform_config": {"config_groups": {}}}, "transforms"),
        ("w4a16", {"format": "marlin-24"}, "'marlin-24' is not supported"),
        ("w4a16", {"config_groups": {"group_0": {"weights": NVFP4}}}, "NVFP4"),
        ("w4a16", {"config_groups": {}}, "no entry of config_groups"),
        ("w4a16", {"config_groups": {"g": {"targets": ["re:("], "weights": {}}}}, "the target"),
        ("fp8", {"fmt": "e5m2"}, "'e5m2' is not supported"),
        ("fp8", {"weight_block_size": [0, 128]}, "weight_block_size"),
    ],
)
def test_an_unsupported_scheme_is_named(make_pair, name, changes, named):
    pair = make_pair(name, only=DOWN)
    with pytest.raises(ConfigError, match=named):
        ask(pair.save(quantization_config=pair.config | changes))


def test_a_tensor_that_the_index_misplaces_is_named(make_pair):
    folder = (pair := make_pair("awq")).save()
    index = {"weight_map": dict.fromkeys([*pair.tensors, "model.lost"], "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ConfigError, match=r"the index puts model\.lost in"):
        ask(folder)


def test_the_launcher_imports_it_without_torch():
    code = "import sys, hookhost_quantized; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
