"""The recurrent, sparse and per-layer families against transformers in float32."""

import os
import subprocess
import sys
from itertools import product

import pytest
import torch

from hookspecs import ConfigError
from support import Engine, random_prompt
from support.oracle import forward, load, new_caches, reference, worst_error

FAMILIES = ["qwen3_moe", "qwen3_5", "gemma4", "qwen4_exp"]
LATER = ["qwen3_5_moe", "qwen3_next", "gemma3", "phi3", "glm4_moe", "gpt_oss", "lfm2"]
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
    "dense layers, raw weights": (
        "qwen3_next",
        {"decoder_sparse_step": 2, "mlp_only_layers": [3], "norm_topk_prob": False},
    ),
    "groups of experts": (
        "glm4_moe",
        {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
        | {"routed_scaling_factor": 2.5, "n_shared_experts": 2, "use_qk_norm": True},
    ),
    "biased convolution": ("lfm2", {"conv_bias": True, "conv_L_cache": 4}),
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


@pytest.mark.slow_after(len(FAMILIES) + len(LATER))
@pytest.mark.parametrize(
    ("family", "seed"), [*product([*FAMILIES, *LATER], [0]), *product(FAMILIES, [1, 2])]
)
def test_each_family_matches_transformers(tiny_checkpoint, family, seed):
    folder = tiny_checkpoint(family, seed)
    model = reference(folder)
    for ops in ["native", "reference"] if seed == 0 else ["native"]:
        engine = Engine(folder, dtype="float32", ops=ops, max_num_batched_tokens=50, threads=1)
        assert worst_error(engine, model, prompts(seed)) < 0.002


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow_after(2)
def test_options_match_transformers(tiny_checkpoint, variant):
    family, config = VARIANTS[variant]
    folder = tiny_checkpoint(family, **config)
    model = reference(folder)
    for ops in "native", "reference":
        engine = Engine(folder, dtype="float32", ops=ops, max_num_batched_tokens=50, threads=1)
        assert worst_error(engine, model, prompts()[3:]) < 0.002


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_16_bit_weights_and_kv_stay_close(tiny_checkpoint, family):
    """With experts or an indexer, rounding can change a pick, and so a logprob by any amount."""
    folder = tiny_checkpoint(family)
    model = reference(folder)
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data = weight.data.bfloat16().float()
    assert worst_error(Engine(folder, dtype="bfloat16", threads=1), model, prompts()[-1:]) < 0.03


@pytest.mark.parametrize("family", [*FAMILIES, "glm4_moe", "gpt_oss", "lfm2"])
def test_a_prompt_can_stop_anywhere_and_go_on_from_copies_of_its_blocks(tiny_checkpoint, family):
    model = load(tiny_checkpoint(family))
    tokens = prompts()[-1][:50]
    whole = forward(model, new_caches(model), (tokens, 0, [0, 1]))
    for cut in range(1, len(tokens)):
        caches = new_caches(model, torch.nan)  # Stale data must not matter.
        before = forward(model, caches, (tokens[:cut], 0, [0, 1]))
        for cache in caches:
            cache[2:], cache[:2] = cache[:2], torch.nan
        after = forward(model, caches, (tokens[cut:], cut, [2, 3]), before=tokens[:cut])
        assert torch.equal(torch.cat([before, after]), whole)


def test_gemma4_gives_the_same_bits_when_it_skips_rows(tiny_checkpoint):
    model = load(tiny_checkpoint("gemma4"))
    tokens = random_prompt(60)
    logits = []
    for every_row in True, False:
        caches = new_caches(model)
        forward(model, caches, (tokens[:30], 0, [0]), every_row=every_row)
        chunks = (tokens[30:], 30, [0, 2]), (tokens[:1], 0, [3]), (tokens[:9], 0, [1])
        logits.append(forward(model, caches, *chunks, every_row=every_row))
    same = (logits[0] == logits[1]).all(1)
    assert same.nonzero().flatten().tolist() == [29, 30, 39]


def test_a_family_that_cannot_be_split_says_so(tiny_checkpoint):
    with pytest.raises(ConfigError, match="runs only on 1 rank"):
        Engine(tiny_checkpoint("gpt2"), tensor_parallel_size=2)


def test_native_families_load_without_transformers(tiny_checkpoint):
    script = """if True:
        import sys
        from support import Engine
        for folder in sys.argv[1:]:
            Engine(folder)
        assert "transformers" not in sys.modules"""
    folders = [tiny_checkpoint(family) for family in [*FAMILIES, "gpt_oss"]]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(
        [sys.executable, "-c", script, *folders], check=True, env=environment, timeout=300
    )
