"""Writes tiny models as GGUF files, with the changes that llama.cpp's converter makes."""

import json
import re
import tempfile
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from hookhost_gguf.source import prepare
from hookspecs import Config
from hookspecs.testing.tiny import CHAT_TEMPLATE

ARCHITECTURES = {"qwen3_moe": "qwen3moe", "qwen3_5": "qwen35", "qwen4_exp": "qwen4exp"}
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
    "ple.ngram_size": "ngram_size",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.conv_kernel": "ple_conv_kernel_size",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "final_logit_softcapping": "final_logit_softcapping",
}
# The names that the gguf package does not map.
RENAMED = {
    r"model.hyper_connection_mixer.(hc|input_mix_weight)_": "output_hc_",
    r"attn_hyper_connection.(hc|input_mix_weight)_": "hc_attn_",
    r"mlp_hyper_connection.(hc|input_mix_weight)_": "hc_ffn_",
    r"attn_hyper_connection.block_inject_weight": "hc_attn_inject",
    r"mlp_hyper_connection.block_inject_weight": "hc_ffn_inject",
    r"self_attn.indexer.(.)_layernorm": r"indexer.\1_norm",
    r"ple\.(key|value|norm_\w+|conv1d)(_proj)?\.": r"ple_\1.",
    r"linear_attn.dt_bias": "ssm_dt.bias",
    r"router.scale": "ffn_gate_inp.scale",
    r"router.per_expert_scale": "ffn_down_exps.scale",
    r"layer_scalar": "layer_output_scale.weight",
    r"(mlp\.)?experts\.(\w+)_proj(.weight)?": r"ffn_\2_exps.weight",
    r"mlp.shared_expert.(\w+)_proj": r"ffn_\1_shexp",
    r"mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    r"mlp.gate\.": "ffn_gate_inp.",
}


class Draft:
    """A file that a test may change before it is written."""

    def __init__(self, folder, family):
        self.folder, self.architecture = folder, ARCHITECTURES.get(family, family)
        self.architecture = self.architecture.replace("mistral", "llama")
        self.config = config = json.loads((folder / "config.json").read_text())
        self.own = {
            key: config[name] for key in KEYS for name in KEYS[key].split() if config.get(name)
        }
        self.own["rope.freq_base"] = config["rope_parameters"].get("rope_theta")
        vocab = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
        self.metadata = {
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "qwen2",
            "tokenizer.ggml.tokens": sorted(vocab, key=vocab.get),
            "tokenizer.ggml.token_type": [3] * 3 + [1] * 256,
            "tokenizer.ggml.merges": ["no merge"],
            "tokenizer.ggml.eos_token_id": 2,
            "tokenizer.chat_template": CHAT_TEMPLATE,
        }
        self.tensors = {}
        weights = load_file(folder / "model.safetensors")
        weights = {name.replace("language_model.", ""): w for name, w in weights.items()}
        if family == "gemma4":
            self._gemma4()
        if family == "qwen4_exp":
            self._qwen4_exp(weights)
        if hybrid := "linear_num_key_heads" in config:
            self.own["rope.dimension_count"] = config["head_dim"] // 2
            heads, dim = config["linear_num_value_heads"], config["linear_value_head_dim"]
            self.own["ssm.inner_size"] = heads * dim
        for name in [name for name in weights if ".experts.0." in name]:
            each = (name.replace("experts.0", f"experts.{e}") for e in range(4))
            weights[name.replace("experts.0", "experts")] = np.stack([*map(weights.pop, each)])
        known = gguf.MODEL_ARCH_NAMES.items()
        like = self.architecture.replace("qwen4exp", "qwen35")
        names = gguf.get_tensor_name_map(next(a for a, name in known if name == like), 8)
        for name, values in weights.items():
            if self.architecture == "llama" and re.search(r"\.[qk]_proj", name):
                halves = values.reshape(-1, 2, config["head_dim"] // 2, *values.shape[1:])
                values = halves.swapaxes(1, 2).reshape(values.shape)
            self.tensors[_rename(name, names)] = self._hybrid(name, values) if hybrid else values

    def _gemma4(self):
        config, own = self.config, self.own
        slides = [kind == "sliding_attention" for kind in config["layer_types"]]
        full = next(iter(config["per_layer_config"].values()))
        kv_heads = full.get("num_key_value_heads", 2), 2
        own["attention.head_count_kv"] = [kv_heads[one] for one in slides]
        own["feed_forward_length"] = [128] * 4 + [128 * (1 + config["use_double_wide_mlp"])] * 2
        own["attention.sliding_window_pattern"] = slides
        own["attention.key_length"], own["attention.key_length_swa"] = 64, 32
        own["rope.freq_base"], own["rope.freq_base_swa"] = 1e6, 1e4
        self.tensors["rope_freqs.weight"] = np.float32([1] * 8 + [1e30] * 24)

    def _qwen4_exp(self, weights):
        own, lookup = self.own, "model.layers.1.ple.ple_embedding"
        own |= {"attention.compress_ratios": [0, 0, 0, 4], "ple.layers": [1], "ple.eos_token_id": 2}
        for key in "layer_multipliers", "head_offsets", "head_vocab_sizes":
            name = key.replace("head_", "ngram_heads_")
            own[f"ple.{key}"] = weights.pop(f"{lookup}.{name}")
        shards = sorted(name for name in weights if name.startswith(lookup))
        table = np.concatenate([weights.pop(name) for name in shards])
        self.tensors["per_layer_token_embd.weight"] = table
        own["embedding_length_per_layer_input"] = table.shape[1]
        both = weights.pop("model.layers.3.self_attn.indexer.index_qk_proj.weight")
        for part, values in ("q", both[:-32]), ("k", both[-32:]):
            self.tensors[f"blk.3.indexer.{part}_proj.weight"] = values

    def _hybrid(self, name, values):
        if "norm" in name:
            return values + ("linear_attn" not in name)
        values = -np.exp(values) if "A_log" in name else values.squeeze()
        if "linear_attn" not in name:
            return values
        keys, heads = self.config["linear_num_key_heads"], self.config["linear_num_value_heads"]
        dim = 1 if re.search("A_log|dt_bias|proj_[ab]", name) else 16
        tiled = np.arange(heads * dim).reshape(keys, -1, dim).swapaxes(0, 1).flatten()
        if "out_proj" in name:
            return values[:, tiled]
        return np.concatenate([values[: -len(tiled)], values[-len(tiled) :][tiled]])

    def fuse(self, fused, *parts, axis=0):
        for layer in range(self.config["num_hidden_layers"]):
            names = [f"blk.{layer}.{part}.weight" for part in parts]
            if all(name in self.tensors for name in names):
                values = np.concatenate([self.tensors.pop(name) for name in names], axis)
                self.tensors[f"blk.{layer}.{fused}.weight"] = values

    def write(self, path, kind="F32", **options):
        """A tensor is an array, which takes this type if it can, or its type and its bytes."""
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        own = {f"{self.architecture}.{key}": value for key, value in self.own.items()}
        for key, value in (own | self.metadata).items():
            if isinstance(value, np.ndarray):
                types = gguf.GGUFValueType
                writer.add_key_value(key, value.tolist(), types.ARRAY, types.UINT64)
            elif value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, values in self.tensors.items():
            if not isinstance(values, tuple):
                fits = values.ndim > 1 and values.shape[-1] % 32 == 0
                chosen = kind if fits else "F32"
                values = chosen, gguf.quantize(values, gguf.GGMLQuantizationType[chosen])
            data = np.ascontiguousarray(values[1])
            writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[values[0]])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def _rename(name, names):
    for old, new in RENAMED.items():
        if re.search(old, name):
            return re.sub(old, new, name).replace("model.layers", "blk")
    return names.get_name(name, (".weight", ".bias"))


@pytest.fixture(scope="session")
def draft(tiny_checkpoint):
    return lambda family="llama", **config: Draft(tiny_checkpoint(family, **config), family)


@pytest.fixture
def source(tmp_path):
    """`source(model, **options)` is the folder that the launcher would get."""

    def get(model, **options):
        return prepare(Config(model=str(model), **options), Path(tempfile.mkdtemp(dir=tmp_path)))

    return get
