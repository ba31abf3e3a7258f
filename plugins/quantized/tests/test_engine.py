"""Quantized models in the engine, against transformers on their dequantized weights."""

import pytest
import torch

from hookspecs import RequestError
from hookspecs.testing import Server, only_error, random_prompt, run_host
from hookspecs.testing import make_request as request

Engine = pytest.importorskip("support", reason="it needs the helpers of a clone").Engine
oracle = pytest.importorskip("support.oracle")

PROMPTS = [random_prompt(21), random_prompt(5)]
NATIVE_ERROR = 0.15
"""The native kernels round activations to 8 bits."""
DOWN = "model.layers.0.mlp.down_proj"
TABLE = "model.layers.1.ple.ple_embedding.ngram_embedding"


def logprobs(engine, *prompts):
    outputs = engine.run(*(request(p, max_tokens=3, seed=1, logprobs=2) for p in prompts))
    return [[output.logprobs for output in one] for one in outputs]


def check_against_transformers(pair):
    engine = Engine(pair.save())
    assert any(place.packed_bytes for place in engine.worker._weights.places.values())
    assert (
        oracle.worst_error(engine, oracle.reference(pair.save_plain()), PROMPTS, 2) < NATIVE_ERROR
    )
    assert logprobs(engine, *PROMPTS) == [logprobs(engine, one)[0] for one in PROMPTS]


def test_a_dense_model(make_pair, served_scheme):
    check_against_transformers(make_pair(served_scheme))


def test_experts(make_pair, served_scheme):
    # Rounding before the router could choose other experts, so attention stays plain.
    check_against_transformers(make_pair(served_scheme, "qwen3_moe", only=".experts."))


def test_gpt_oss_in_mxfp4(make_pair):
    """With one layer, since rounding in its experts could change what a later router picks."""
    pair = make_pair("mxfp4", "gpt_oss", only="none", layer_types=["sliding_attention"])
    for name in [name for name in pair.plain if name.endswith("_proj")]:
        pair.quantize_stack(name)
    check_against_transformers(pair)


@pytest.mark.parametrize(
    ("family", "only"),
    [
        ("phi3", "_proj.weight"),
        pytest.param("qwen3_next", ".0.linear_attn.in_proj", marks=pytest.mark.slow),
    ],
)
def test_fused_projections_stay_packed(make_pair, family, only):
    pair = make_pair("fp8 edges", family, only)
    check_against_transformers(pair)
    places = Engine(pair.save()).worker._weights.places
    assert pair.quantized and all(places[name].packed_bytes for name in pair.quantized)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["w4a16", "float channel"])
def test_the_embedding_and_the_head(make_pair, name):
    pair = make_pair(name, only="embed_tokens")
    pair.quantize("lm_head.weight")
    check_against_transformers(pair)


@pytest.mark.slow
def test_reference_ops_run_the_exact_weights(make_pair):
    pair = make_pair("gptq act-order", "qwen3_moe")
    engine, plain = (Engine(one, ops="reference") for one in (pair.save(), pair.save_plain()))
    assert logprobs(engine, *PROMPTS) == logprobs(plain, *PROMPTS)


@pytest.mark.parametrize(
    ("family", "config"),
    [("qwen2", {}), pytest.param("llama", {"attention_bias": True}, marks=pytest.mark.slow)],
)
def test_autogptq_s_biases_of_zeros_change_nothing(make_pair, family, config):
    pair = make_pair("gptq", family, **config)
    for name in pair.quantized:
        bias = name.replace(".weight", ".bias")
        pair.tensors[bias] = torch.zeros(len(pair.plain[name]))
        if bias in pair.plain:
            pair.plain[bias] = pair.tensors[bias]
    check_against_transformers(pair)


def test_a_tower_that_is_skipped_may_hold_anything(make_pair):
    pair = make_pair("awq")
    pair.tensors["model.visual.merger.qweight"] = torch.ones(3)
    assert logprobs(Engine(pair.save()), PROMPTS[1])


def test_an_update_of_a_quantized_weight_is_refused_by_name(make_pair):
    update = Engine(make_pair("awq").save()).worker._weights.new_update()
    update.add("model.norm.weight", torch.ones(64))
    with pytest.raises(RequestError, match=f"{DOWN}.weight is quantized"):
        update.add(f"{DOWN}.weight", torch.ones(64, 128))


def test_fp8_qwen4_exp_with_its_table_offloaded(make_pair):
    pair = make_pair("fp8 block", "qwen4_exp", only=".experts.")
    pair.tensors[f"{TABLE}.weight_scale"] = scale = torch.tensor([0.03])
    for name in [name for name in pair.plain if name.startswith(TABLE)]:
        pair.tensors[name] = (pair.plain[name] / scale).to(torch.float8_e4m3fn)
        pair.plain[name] = pair.tensors[name].float() * scale
    with Engine(folder := pair.save(), ["ple_offload"]) as engine:
        assert any(place.provided for place in engine.worker._weights.places.values())
        assert (
            oracle.worst_error(engine, oracle.reference(pair.save_plain()), PROMPTS[1:], 2)
            < NATIVE_ERROR
        )
        assert logprobs(engine, *PROMPTS) == logprobs(Engine(folder), *PROMPTS)


@pytest.mark.parametrize(
    ("name", "family", "only"),
    [
        ("gptq act-order", "llama", "_proj"),
        pytest.param("fp8 edges", "qwen3_moe", ".experts.", marks=pytest.mark.slow),
        pytest.param("gptq act-order", "qwen3_5", "_proj", marks=pytest.mark.slow),
    ],
)
def test_a_server_with_two_ranks(make_pair, name, family, only):
    pair, prompt = make_pair(name, family, only), PROMPTS[0]
    with Server(pair.save(), "--threads=1", "--tensor-parallel-size=2") as server:
        reply = server.complete(prompt, max_tokens=1, echo=True, logprobs=0)
        assert not server.complaints
    found = torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"][1 : len(prompt)])
    with torch.inference_mode():
        odds = oracle.reference(pair.save_plain())(torch.tensor([prompt])).logits[0].log_softmax(-1)
    assert (found - odds[range(len(found)), prompt[1:]]).abs().max() < NATIVE_ERROR


@pytest.mark.slow
def test_a_server_refuses_a_bad_checkpoint_in_one_line(make_pair):
    pair = make_pair("awq")
    pair.tensors[f"{DOWN}.scales"] = None
    result = run_host("serve", pair.save(), "--port=0")
    result.stderr = "\n".join(line for line in result.stderr.splitlines() if " INFO " not in line)
    assert f"plugin quantized: the checkpoint lacks the tensor {DOWN}.scales" in only_error(result)
