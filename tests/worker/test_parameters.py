"""Reading a live model's weights back, by their names in the checkpoint."""

import threading
from functools import reduce

import pytest
import torch
from safetensors.torch import load_file

from gpu_check.quantized import FORMS
from hookspecs import RequestError
from hookspecs.testing.tiny import EXPERTS
from host.common.deadline import within
from host.models.builder import ModelBuilder
from host.models.parallel import Ranks
from host.ops.quantized import dequantize
from host.ops.reference import ReferenceOps
from host.worker.orders import Invoke
from host.worker.weights import Weights
from support import Engine
from support.oracle import load
from support.quantized import PartlyQuantized
from support.ranks import on_ranks

slow = pytest.mark.slow
TRITON = [slow, pytest.mark.triton]
BIASES = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
MODELS = {
    "llama": BIASES,
    "qwen3_5": {"attention_bias": True},
    "gemma4": {},
    "qwen4_exp": {},
    "qwen3_moe": {},
}
UP = "model.layers.0.mlp.up_proj.weight"


def reading(weights, ranks=None):
    def assemble(_, tensor):
        data = tensor.view(-1).view(torch.uint8)
        data.copy_(reduce(torch.bitwise_or, ranks.gather(data)))

    return weights.collecting([], assemble)


def read_all(folder, size=1, **options):
    def run(ranks):
        with reading(weights := load(folder, ranks, **options).weights, ranks):
            return dict(weights.named_parameters())

    first, *others = on_ranks(size, run)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    return first


def check(found, expected, less_one=False):
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        error = 2**-24 if less_one and "norm" in name else 0
        torch.testing.assert_close(tensor, expected[name].to(tensor.dtype), rtol=0, atol=error)


@pytest.mark.parametrize(
    ("ops", "size"),
    [
        ("native", 2),
        pytest.param("native", 1, marks=slow),
        pytest.param("reference", 2, marks=slow),
        pytest.param("triton", 2, marks=TRITON),
    ],
)
@pytest.mark.parametrize("family", MODELS)
def test_every_tensor_reads_back_whole(tiny_checkpoint, family, ops, size):
    folder = tiny_checkpoint(family, **MODELS[family])
    found = read_all(folder, size, ops=ops)
    check(found, load_file(folder / "model.safetensors"), family in ("qwen3_5", "qwen4_exp"))


@pytest.mark.parametrize(
    ("family", "config"),
    [("gpt2", {"tie_word_embeddings": True}), pytest.param("mixtral", EXPERTS, marks=slow)],
)
def test_the_fallback_s_tensors_read_back(tiny_checkpoint, family, config):
    folder = tiny_checkpoint(family, **config)
    check(read_all(folder), load_file(folder / "model.safetensors"))


def test_matrices_have_the_server_s_dtype(tiny_checkpoint):
    folder = tiny_checkpoint("llama", **BIASES)
    found = read_all(folder, dtype="bfloat16")
    assert all((one.dtype == torch.bfloat16) == (one.ndim == 2) for one in found.values())
    check(found, load_file(folder / "model.safetensors"))


def test_int8_gives_the_values_that_the_kernels_multiply(tiny_checkpoint):
    found, exact = (read_all(tiny_checkpoint(), quantization=q)[UP] for q in ("int8", None))
    assert 0 < (found - exact).norm() / exact.norm() < 0.02


@pytest.mark.parametrize(
    ("family", "form", "ops"),
    [
        ("llama", "scattered", "native"),
        ("qwen4_exp", "one zero", "native"),
        pytest.param("qwen4_exp", "zeros", "triton", marks=TRITON),
        *(pytest.param("qwen3_5", form, "native", marks=slow) for form in FORMS),
    ],
)
@pytest.mark.exhaustive_with("triton")
def test_quantized_matrices_read_back_dequantized(tiny_checkpoint, family, form, ops):
    folder = tiny_checkpoint(family, **MODELS[family])
    checkpoint = PartlyQuantized(folder, form, "model.layers.1." if family != "qwen3_5" else "proj")
    found = read_all(folder, 2, ops=ops, checkpoint=checkpoint)
    expected = {name: dequantize(checkpoint.read(name)) for name in checkpoint.stored}
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-7)


def test_a_tied_head_and_fused_experts_can_be_named_either_way(tiny_checkpoint):
    folder = tiny_checkpoint("qwen3_moe", tie_word_embeddings=True)
    stored, experts = load_file(folder / "model.safetensors"), "model.layers.1.mlp.experts"
    with reading(weights := load(folder).weights):
        assert weights.get_parameter("lm_head.weight").equal(stored["model.embed_tokens.weight"])
        halves = [stored[f"{experts}.3.{part}_proj.weight"] for part in ("gate", "up")]
        assert weights.get_parameter(f"{experts}.gate_up_proj")[3].equal(torch.cat(halves))


def test_a_read_is_a_copy_of_what_the_layers_hold(tiny_checkpoint):
    loaded, name = load(tiny_checkpoint()), "model.norm.weight"
    loaded.model.norm.weight.fill_(3)
    with reading(loaded.weights):
        loaded.weights.get_parameter(name).zero_()
        assert loaded.weights.get_parameter(name).tolist() == [3] * 64


def test_what_cannot_be_read_says_why():
    build = ModelBuilder(ReferenceOps(), torch.float32, 8, 8, Ranks())
    build.weight("kept", (2,), print)
    build.tensor("halved", 2)
    build.unpack("halved", (2,), ["halved"], lambda values: [values / 2])
    weights = Weights(
        build.weights,
        {},
        lambda name: None if name == "tower" else name,
        build.weights,
        variants=build.variants,
        embedding="",
    )
    with pytest.raises(RuntimeError, match="only on the thread of a hook or a call"):
        weights.get_parameter("kept")
    for name, reason in {
        "kept": "gave the builder no `read`",
        "halved": "changes or drops values",
        "tower": "does not use it",
        "keppt": "has no weight 'keppt'.*kept",
    }.items():
        with reading(weights), pytest.raises(RequestError, match=reason):
            weights.get_parameter(name)


@slow
def test_an_offloaded_table_is_refused_by_name_and_left_out_of_the_list(tiny_checkpoint):
    table = "model.embed_tokens_per_layer.weight"
    with Engine(tiny_checkpoint("gemma4"), ["ple_offload"]) as engine:
        weights = engine.worker._weights
        with reading(weights):
            assert weights.weight_shapes.keys() - dict(weights.named_parameters()) == {table}
            with pytest.raises(RequestError, match="held by a plugin"):
                weights.get_parameter(table)


@pytest.mark.triton
def test_on_a_gpu_calls_and_clean_ups_run_on_the_rank_s_own(tiny_checkpoint, monkeypatch):
    pytest.importorskip("triton")
    from support import fake_gpu

    folder = tiny_checkpoint(num_hidden_layers=1, num_attention_heads=2, **BIASES)
    current, seen = threading.local(), []

    def note():
        seen.append(getattr(current, "device", "the default"))

    def init(extensions):
        extensions._worker.expose("note", note)
        extensions._worker.defer(note)

    monkeypatch.setattr("hookhost_worker_ext.extensions.Extensions.init", init)
    with fake_gpu.FakeGpu(monkeypatch):
        monkeypatch.setattr("torch.cuda.set_device", lambda one: setattr(current, "device", one))
        limits = {"max_num_seqs": 1, "max_num_batched_tokens": 2, "kv_cache_tokens": 64}
        engine = Engine(folder, ["worker_ext"], device="cuda", enforce_eager=True, **limits)
        with reading(weights := engine.worker._weights):
            found = dict(weights.named_parameters())
    check(found, load_file(folder / "model.safetensors"))

    engine.executor.invoke(Invoke("worker_ext.note", {}, 60))
    within(60, engine.__exit__)
    assert seen == [fake_gpu.CUDA] * 2
