"""Turns a header's metadata into the config.json of its family."""

import re
from collections.abc import Callable
from typing import Any

from hookhost_gguf.header import Header
from hookhost_gguf.metadata import Metadata
from hookspecs import ConfigError

Json = dict[str, Any]

HARMLESS = re.compile(
    r"vocab_size|ple\.image_token_id|rope\.dimension_sections"
    r"|rope\.scaling\.(original_context_length|finetuned|yarn_.*)"
)
"""Keys that the tensors imply, that only images need, or that only a refused scaling needs."""
LARGEST_DEPTH = 4096


def model_config(header: Header) -> Json:
    general = Metadata(header, "general")
    architecture, kind = general.get("architecture", str, ""), general.get("type", str, "model")
    if architecture == "clip" or kind == "mmproj":
        raise ConfigError(f"{header.file} is a multimodal projector; give the model's own file")
    if kind == "adapter":
        raise ConfigError(f"{header.file} is an adapter, not a model; merge it into its base model")
    general.expect("type", "model")
    if general.need("architecture", str) not in FAMILIES:
        known = ", ".join(FAMILIES)
        raise general.error(f"the architecture {architecture!r} is unknown; these run: {known}")
    if any(key.startswith("prism.hadamard.") for key in header.metadata):
        raise general.error("its weights are rotated (prism.hadamard), which is not supported")

    meta = Metadata(header, architecture)
    config = FAMILIES[architecture](meta, _common(meta))
    for key, value in meta.unread.items():
        if value and not HARMLESS.fullmatch(key):
            raise meta.unsupported(key, value)
    return config


def _rows(meta: Metadata, tensor: str) -> int:
    if tensor not in meta.header.tensors:
        raise meta.error(f"it lacks the tensor {tensor}, so it is not a whole model")
    return meta.header.tensors[tensor].shape[0]


def _common(meta: Metadata) -> Json:
    meta.expect("attention.causal", True)
    types = {span.type for span in meta.header.tensors.values()}
    half = types <= {
        "F16",
        "F32",
    }  # Otherwise bfloat16, since some models overflow float16 on a GPU.
    # The blocks that predict further tokens come last, and are not run.
    layers = meta.count("block_count") - meta.get("nextn_predict_layers", int, 0)
    if not 0 < layers <= LARGEST_DEPTH:
        raise meta.unsupported("block_count", meta.count("block_count"))
    return {
        "dtype": "float32" if types == {"F32"} else "float16" if half else "bfloat16",
        "vocab_size": _rows(meta, "token_embd.weight"),
        "tie_word_embeddings": "output.weight" not in meta.header.tensors,
        "max_position_embeddings": meta.count("context_length"),
        "hidden_size": meta.count("embedding_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": meta.count("attention.head_count"),
        "rms_norm_eps": meta.need("attention.layer_norm_rms_epsilon", float),
        "attention_bias": any(name.endswith("attn_output.bias") for name in meta.header.tensors),
    }


def _head_dim(meta: Metadata, usual: int, suffix: str = "", partial: bool = False) -> int:
    dim = meta.count(f"attention.key_length{suffix}", usual)
    meta.expect(f"attention.value_length{suffix}", dim)
    if not partial:
        meta.expect(f"rope.dimension_count{suffix}", dim)
    return dim


def _rope(meta: Metadata) -> Json:
    scaling = meta.get("rope.scaling.type", str, "linear")
    if scaling not in ("none", "linear"):
        raise meta.unsupported("rope.scaling.type", scaling)
    meta.expect("rope.scaling.attn_factor", 1.0)
    factor = meta.get("rope.scaling.factor", float, meta.get("rope.scale_linear", float, 0))
    rope = {"rope_type": "default", "rope_theta": meta.get("rope.freq_base", float, 10_000.0)}
    if scaling == "linear" and factor not in (0, 1):
        rope |= {"rope_type": "linear", "factor": factor}
    return rope


def _attention(meta: Metadata, config: Json, partial: bool = False) -> Json:
    heads = config["num_attention_heads"]
    return config | {
        "num_key_value_heads": meta.count("attention.head_count_kv", heads),
        "head_dim": _head_dim(meta, config["hidden_size"] // heads, partial=partial),
        "rope_parameters": _rope(meta),
    }


def _dense(meta: Metadata, config: Json) -> Json:
    sizes = {"model_type": meta.prefix, "intermediate_size": meta.count("feed_forward_length")}
    return sizes | _attention(meta, config)


def _experts(meta: Metadata) -> Json:
    return {
        "num_experts": meta.count("expert_count"),
        "num_experts_per_tok": meta.count("expert_used_count"),
        "moe_intermediate_size": meta.count("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _llama(meta: Metadata, config: Json) -> Json:
    if experts := meta.get("expert_count", int, 0):
        raise meta.error(f"a llama with {experts} experts, such as Mixtral, is not supported")
    config = _dense(meta, config) | {"mlp_bias": "blk.0.ffn_down.bias" in meta.header.tensors}
    if window := meta.get("attention.sliding_window", int, 0):
        config |= {"model_type": "mistral", "sliding_window": window}
    return config


def _qwen3_moe(meta: Metadata, config: Json) -> Json:
    return _dense(meta, config) | _experts(meta) | {"model_type": "qwen3_moe"}


def _flags(meta: Metadata, key: str, layers: int, usual: list[bool]) -> list[bool]:
    if len(flags := meta.get(key, list[bool], usual)) < layers:
        raise meta.error(f"{meta.prefix}.{key} must have an entry for every layer")
    return flags[:layers]


def _hybrid(meta: Metadata, config: Json) -> Json:
    config, layers = _attention(meta, config, partial=True), config["num_hidden_layers"]
    # Half a dimension more keeps the product from rounding down.
    turned, dim = meta.count("rope.dimension_count"), config["head_dim"]
    share = turned / dim if int(turned / dim * dim) == turned else (turned + 0.5) / dim
    config["rope_parameters"]["partial_rotary_factor"] = share
    interval = meta.count("full_attention_interval", 4)
    usual = [(layer + 1) % interval != 0 for layer in range(layers)]
    recurrent = _flags(meta, "attention.recurrent_layers", layers, usual)
    value_heads = meta.count("ssm.time_step_rank")
    return config | {
        "layer_types": ["linear_attention" if one else "full_attention" for one in recurrent],
        "linear_conv_kernel_dim": meta.count("ssm.conv_kernel"),
        "linear_num_key_heads": meta.count("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": meta.count("ssm.state_size"),
        "linear_value_head_dim": meta.count("ssm.inner_size") // value_heads,
    }


def _qwen3_5(meta: Metadata, config: Json) -> Json:
    inner = meta.count("feed_forward_length")
    return _hybrid(meta, config) | {"model_type": "qwen3_5_text", "intermediate_size": inner}


def _qwen4_exp(meta: Metadata, config: Json) -> Json:
    config = _hybrid(meta, config) | _experts(meta)
    meta.get("feed_forward_length", int, 0)  # No layer is dense.
    ratios = meta.need("attention.compress_ratios", list[int])
    kinds = zip(ratios, config["layer_types"], strict=False)
    sparse = {ratio for ratio, kind in kinds if kind == "full_attention"}
    if len(sparse) != 1 or 0 in sparse:
        raise meta.unsupported("attention.compress_ratios", ratios)
    config |= {
        "model_type": "qwen4_exp_text",
        "output_gate_type": "sigmoid",
        "shared_expert_intermediate_size": meta.count("expert_shared_feed_forward_length"),
        "hc_count": meta.count("hyper_connection.count"),
        "hc_lowrank": meta.count("hyper_connection.low_rank"),
        "indexer_n_heads": meta.count("attention.indexer.head_count"),
        "indexer_head_dim": meta.count("attention.indexer.key_length"),
        "indexer_budget": meta.count("attention.indexer.top_k"),
        "indexer_compress_ratio": sparse.pop(),
    }
    if not (layers := meta.get("ple.layers", list[int], [])):
        return config
    if len(layers) > 1:
        raise meta.unsupported("ple.layers", layers)
    longest, each = meta.count("ple.ngram_size"), meta.count("ple.heads_per_ngram")
    for key in "ple.layer_multipliers", "ple.head_offsets":  # They become tensors.
        meta.need(key, list[int])
    return config | {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": meta.count("embedding_length_per_layer_input") * (longest - 1) * each,
        "ple_conv_kernel_size": meta.count("ple.conv_kernel"),
        "ngram_size": longest,
        "heads_per_ngram": each,
        # The file has neither of these two, but they give the same sizes and padding.
        "ngram_vocab_size_base": meta.per_layer("ple.head_vocab_sizes", 1)[0],
        "make_ngram_vocab_size_divisible_by": _rows(meta, "per_layer_token_embd.weight"),
        "eos_token_id": meta.need("ple.eos_token_id", int),
    }


def _gemma4(meta: Metadata, config: Json) -> Json:
    layers, tensors = config["num_hidden_layers"], meta.header.tensors
    slides = _flags(meta, "attention.sliding_window_pattern", layers, [])
    if slides[-1] or not any(slides):
        raise meta.unsupported("attention.sliding_window_pattern", slides)
    kv_heads = meta.per_layer("attention.head_count_kv", layers)
    inner = meta.per_layer("feed_forward_length", layers)
    dims = {False: _head_dim(meta, 0), True: _head_dim(meta, 0, "_swa")}
    usual = kv_heads[slides.index(True)], dims[True]
    local_theta = meta.get("rope.freq_base_swa", float, 10_000.0)
    full = f"blk.{slides.index(False)}"
    config |= {
        "model_type": "gemma4_text",
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "num_key_value_heads": usual[0],
        "head_dim": usual[1],
        "per_layer_config": {
            str(layer): {"num_key_value_heads": kv_heads[layer], "head_dim": dims[slides[layer]]}
            for layer in range(layers)
            if (kv_heads[layer], dims[slides[layer]]) != usual
        },
        "attention_k_eq_v": not {f"{full}.attn_v.weight", f"{full}.attn_qkv.weight"} & {*tensors},
        "layer_types": ["sliding_attention" if one else "full_attention" for one in slides],
        "sliding_window": meta.count("attention.sliding_window"),
        "rope_parameters": {
            "full_attention": _rope(meta),
            "sliding_attention": {"rope_type": "default", "rope_theta": local_theta},
        },
        "num_kv_shared_layers": meta.get("attention.shared_kv_layers", int, 0),
        "hidden_size_per_layer_input": meta.get("embedding_length_per_layer_input", int, 0),
        "final_logit_softcapping": meta.get("final_logit_softcapping", float, 0) or None,
    }
    if config["hidden_size_per_layer_input"]:
        config["vocab_size_per_layer_input"] = _rows(meta, "per_layer_token_embd.weight")
    if meta.get("expert_count", int, 0):
        config |= {
            "enable_moe_block": True,
            "num_experts": meta.count("expert_count"),
            "top_k_experts": meta.count("expert_used_count"),
            "moe_intermediate_size": meta.count("expert_feed_forward_length"),
        }
    return config


FAMILIES: dict[str, Callable[[Metadata, Json], Json]] = {
    "llama": _llama,
    "qwen2": _dense,
    "qwen3": _dense,
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen4exp": _qwen4_exp,
    "gemma4": _gemma4,
}
