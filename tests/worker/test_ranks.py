"""Tensor parallelism: the model in slices, and the processes that hold them."""

import math
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from transformers import AutoModelForCausalLM

from hookhost_qwen_hybrids.qwen3_5 import Qwen35Config
from hookspecs import ConfigError
from hookspecs.testing import Server
from hookspecs.testing.tiny import SHAPE
from host.common.model_source import find_model
from host.models.weight import shape_at
from support import REAL_MODEL, Engine, random_prompt
from support.namespaces import two_machines
from support.oracle import forward, load, new_caches
from support.quantized import PartlyQuantized
from support.ranks import on_ranks

TWO = "--tensor-parallel-size", "2"
ASKED = {"max_tokens": 8, "seed": 1, "logprobs": 5, "echo": True, "ignore_eos": True}
ASKED |= {"return_token_ids": True, "return_tokens_as_token_ids": True}


def expected_logprobs(folder, tokens):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        return [model(torch.tensor([one])).logits[0].log_softmax(-1) for one in tokens]


def worst_error(server, folder, prompts):
    choices = server.complete(prompts, **ASKED)["choices"]
    tokens = [choice["prompt_token_ids"] + choice["token_ids"] for choice in choices]
    return max(
        abs(float(row[int(name.removeprefix("token_id:"))]) - value)
        for choice, rows in zip(choices, expected_logprobs(folder, tokens), strict=True)
        for row, top in zip(rows[:-1], choice["logprobs"]["top_logprobs"][1:], strict=True)
        for name, value in top.items()
    )


@pytest.mark.parametrize("ops", ["native", "reference"])
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        (
            "gemma4",
            {
                "enable_moe_block": True,
                "num_experts": 4,
                "top_k_experts": 2,
                "moe_intermediate_size": 24,
            },
        ),
        *((name, {}) for name in ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen4_exp")),
        ("qwen3_5", {"attention_bias": True}),
    ],
)
@pytest.mark.slow_after(6)
def test_each_family_s_halves_add_up_to_transformers(tiny_checkpoint, family, config, ops):
    # These split only their MLPs, and Qwen3.5's ranks each read all of q_proj to take it apart.
    share = {"gemma4": 1, "qwen4_exp": 1, "qwen3_5": 0.55}.get(family, 0.52)
    check_shares(tiny_checkpoint(family, **config), 2, ops, share)


def test_qwen3_5_runs_on_more_ranks_than_it_has_kv_heads(tiny_checkpoint):
    heads = {"linear_num_key_heads": 4, "linear_num_value_heads": 12}
    check_shares(tiny_checkpoint("qwen3_5", **heads), 4, "native", 0.32)


@pytest.mark.parametrize("only", ["0.linear_attn.in_proj", "0.self_attn."])
def test_qwen3_5_s_quantized_matrices_are_split_as_they_are(tiny_checkpoint, only):
    """They are in the first layer, so that they round the same inputs on any number of ranks."""
    kinds = sorted(["linear_attention", "full_attention"], reverse="linear" in only)
    folder = tiny_checkpoint("qwen3_5", num_hidden_layers=2, layer_types=kinds)

    def run(ranks):
        loaded = load(folder, ranks, checkpoint=PartlyQuantized(folder, "one zero", only))
        assert sum(bool(w.packed_bytes) for w in loaded.weights.places.values()) == 4
        return forward(loaded, new_caches(loaded), (random_prompt(40), 0, [0, 1]))

    assert (on_ranks(2, run)[0] - run(None)).abs().max() < 0.002


def check_shares(folder, size, ops, share):
    prompt = [258, *random_prompt(59)]

    def run(ranks):
        loaded = load(folder, ranks, ops)
        weights = loaded.weights.places.values()
        held = sum(math.prod(shape_at(w.shape, w.own)) for w in weights)
        assert held < share * sum(math.prod(w.shape) for w in weights)
        return forward(loaded, new_caches(loaded), (prompt, 0, [0, 1]))

    first, *others = on_ranks(size, run)
    assert all(map(first.equal, others))
    assert (first.log_softmax(-1) - expected_logprobs(folder, [prompt])[0]).abs().max() < 0.002


@pytest.mark.parametrize(
    ("heads", "kv_heads", "key_heads", "most"),
    [(8, 2, 16, 8), (16, 4, 16, 16), (24, 4, 16, 8), (24, 4, 12, 4), (6, 3, 2, 1)],
)
def test_no_rank_of_qwen3_5_has_queries_for_part_of_two_kv_heads(heads, kv_heads, key_heads, most):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    sizes |= {"linear_num_key_heads": key_heads, "linear_num_value_heads": 48}
    assert (
        Qwen35Config.parse(SHAPE | sizes | {"vocab_size": 9, "intermediate_size": 96}).most_ranks
        == most
    )


def test_two_ranks_match_transformers(tiny_checkpoint):
    folder = tiny_checkpoint("qwen2")
    prompts = [random_prompt(length) for length in (1, 33, 300)]
    with Server(folder, *TWO, "--max-num-batched-tokens", "100") as server:
        assert worst_error(server, folder, prompts) < 0.002


@pytest.mark.exhaustive
def test_the_real_model_runs_on_three_ranks_with_the_same_bits_in_any_batch():
    prompts = [random_prompt(length, vocab=49152) for length in (5, 40, 70)]
    with Server(REAL_MODEL, "--tensor-parallel-size", "3") as server:
        assert worst_error(server, find_model(REAL_MODEL), prompts[1:2]) < 0.03
        asked = {"max_tokens": 4, "seed": 1, "logprobs": 3}
        together = [choice["logprobs"] for choice in server.complete(prompts, **asked)["choices"]]
        assert together == [server.complete(p, **asked)["choices"][0]["logprobs"] for p in prompts]


def test_a_size_that_does_not_divide_is_refused_with_those_that_do(tiny_checkpoint):
    with pytest.raises(ConfigError, match=r"these sizes do: 1, 3$"):
        Engine(find_model(REAL_MODEL), tensor_parallel_size=2)
    with pytest.raises(ConfigError, match="only on 1 rank"):
        Engine(tiny_checkpoint(num_key_value_heads=1), tensor_parallel_size=2)


@contextmanager
def second_node(folder, *flags):
    command = [sys.executable, "-m", "host", "serve", folder, *flags, "--node-rank", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.mark.slow
def test_two_nodes_match_transformers_and_stop_together(tiny_checkpoint):
    folder = tiny_checkpoint("qwen3")
    with two_machines() as (first, second):
        flags = *TWO, "--nnodes", "2", "--master-addr", first.address
        with second.inside(), second_node(folder, *flags) as node:
            with first.inside(), Server(folder, *flags) as server:
                assert worst_error(server, folder, [random_prompt(2), random_prompt(90)]) < 0.002
                assert server.stop() == 0
            assert node.wait(30) == 0


@pytest.mark.slow
def test_nodes_that_disagree_both_say_on_what(tiny_checkpoint):
    flags = *TWO, "--nnodes", "2"
    message = "--dtype is 'auto' on rank 0, but 'float16' on rank 1"
    with (
        two_machines() as (machine, _),
        machine.inside(),
        second_node(tiny_checkpoint(), *flags, "--dtype", "float16") as node,
    ):
        with pytest.raises(RuntimeError, match=message):
            Server(tiny_checkpoint(), *flags)
        assert node.wait(30) == 1
        assert message in node.stderr.read()
