"""The recurrent, sparse and per-layer families against transformers in float32."""

import pytest

from oracle import reference, worst_error
from support import Engine, random_prompt

FAMILIES = ["qwen3_moe", "qwen3_5", "gemma4", "qwen4_exp"]
END_OF_TEXT = 2
TWO_ATTENTIONS = {"layer_types": ["linear_attention", "full_attention"] * 2}
ODD_HEADS = {"linear_key_head_dim": 10, "linear_value_head_dim": 44, "linear_conv_kernel_dim": 2}
VARIANTS = {
    "some dense layers": (
        "qwen3_moe",
        {"decoder_sparse_step": 2, "mlp_only_layers": [3], "norm_topk_prob": True},
    ),
    "window": ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 20}),
    "biases, tied": (
        "qwen3_5",
        TWO_ATTENTIONS | ODD_HEADS | {"attention_bias": True, "tie_word_embeddings": True},
    ),
    "experts, keys as values": (
        "gemma4",
        {
            "enable_moe_block": True,
            "num_experts": 5,
            "top_k_experts": 2,
            "moe_intermediate_size": 24,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "hidden_size_per_layer_input": 0,
            "num_kv_shared_layers": 0,
            "final_logit_softcapping": None,
        },
    ),
    "two tables, groups across blocks": (
        "qwen4_exp",
        TWO_ATTENTIONS
        | {"ple_layer_ids": [1, 3], "ngram_size": 4, "ple_embed_dim": 72, "eos_token_id": [2, 7]}
        | {"indexer_compress_ratio": 3, "indexer_budget": 18, "hc_count": 3}
        | {"output_gate_type": None, "norm_topk_prob": False},
    ),
}


def prompts(seed=0):
    """They end on each side of a window, a budget and a block, and the last holds three texts."""
    texts = [*random_prompt(40, seed), END_OF_TEXT, 9, END_OF_TEXT, END_OF_TEXT]
    lengths = 1, 2, 15, 31, 33
    return [*(random_prompt(n, seed) for n in lengths), texts + random_prompt(120, seed)]


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(tiny_checkpoint, family, seed):
    folder = tiny_checkpoint(family, seed)
    model = reference(folder)
    for ops in ["native", "reference"] if seed == 0 else ["native"]:
        engine = Engine(folder, dtype="float32", ops=ops, max_num_batched_tokens=50)
        assert worst_error(engine, model, prompts(seed)) < 0.002


@pytest.mark.parametrize("variant", VARIANTS)
def test_options_match_transformers(tiny_checkpoint, variant):
    family, config = VARIANTS[variant]
    folder = tiny_checkpoint(family, **config)
    model = reference(folder)
    for ops in "native", "reference":
        engine = Engine(folder, dtype="float32", ops=ops, max_num_batched_tokens=50)
        assert worst_error(engine, model, prompts()[3:]) < 0.002
