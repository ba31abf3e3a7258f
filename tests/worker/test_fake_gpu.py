"""The code that `--device cuda` runs, on a stand-in for the device."""

import importlib
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import support
from gpu_check import models
from gpu_check.engine import Engine
from hookhost_speculate.drafter import Speculator
from hookspecs import ConfigError
from hookspecs.llama import Decoder
from host.engine.structured.constraints import Grammars
from host.frontend.tokenizer import Tokenizer
from host.models.parallel import Ranks
from host.ops import select_device
from host.worker.orders import Settle
from host.worker.runner import Runner
from support import draft_model_of, request
from support.variants import random_matrices

pytest.importorskip("triton")
fake_gpu = importlib.import_module("support.fake_gpu")
pytestmark = pytest.mark.triton

CUDA = fake_gpu.CUDA
# The interpreter's time grows with the layers and the heads.
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
HYBRID = SMALL | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
GEMMA = SMALL | {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
GEMMA |= {"num_kv_shared_layers": 1}
EXPERTS = {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 1}
STEPPED = {"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 4}
LIMITS = {"threads": 1, "max_num_seqs": 1, "max_num_batched_tokens": 8}


@pytest.fixture
def gpu(monkeypatch):
    import hookhost_transformers_fallback.config  # noqa: F401  (transformers looks for a GPU on import.)

    with fake_gpu.FakeGpu(monkeypatch) as gpu:
        yield gpu


def llama(**options):
    return Engine(models.config_of("llama", **SMALL), **LIMITS | options)


def test_the_stand_in_refuses_what_a_gpu_would(gpu):
    there = torch.ones(2, device=CUDA)
    for mistake in lambda: there + torch.ones(2), there.numpy, lambda: torch.ones(2)[there.int()]:
        with pytest.raises(AssertionError):
            mistake()
    with pytest.raises(AssertionError, match="waits"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        there.tolist()


FAMILIES = {
    "qwen2": ("qwen2", "bfloat16", SMALL),
    "qwen3_moe": ("qwen3_moe", "float32", SMALL),
    "gemma4": ("gemma4", "float32", GEMMA),
    "gemma4_moe": ("gemma4", "bfloat16", GEMMA | EXPERTS | {"moe_intermediate_size": 8}),
    "qwen3_5": ("qwen3_5", "bfloat16", HYBRID),
    "qwen4_exp": ("qwen4_exp", "float32", HYBRID | {"indexer_budget": 4, "ple_layer_ids": [1]}),
    "qwen3_next": ("qwen3_next", "float32", HYBRID),
    "gemma3": ("gemma3", "float32", SMALL | {"layer_types": ["sliding_attention"]}),
    "phi3": ("phi3", "bfloat16", SMALL),
    "ministral3": (
        "llama",
        "float32",
        SMALL | {"model_type": "ministral3", "rope_parameters": STEPPED},
    ),
    "glm4_moe": ("glm4_moe", "float32", SMALL | {"first_k_dense_replace": 0, "n_group": 2}),
    "gpt_oss": ("gpt_oss", "float32", SMALL | {"num_hidden_layers": 2}),
    "lfm2": ("lfm2", "float32", SMALL | {"num_hidden_layers": 2}),
    "fallback": ("fallback", "bfloat16", SMALL),
}
LATER = {"qwen3_next", "gemma3", "phi3", "ministral3", "glm4_moe", "gpt_oss", "lfm2"}
ASKING = {"seed": 1, "top_p": 0.9, "logprobs": 2, "allowed_token_ids": range(3, 99)}


def slow_except(fast, names):
    return [pytest.param(one, marks=[pytest.mark.slow] * (one != fast)) for one in names]


def costs_of_a_decode(gpu, engine):
    """Graphs replayed, waits for the device, and copies from it."""
    engine.add([4, 5], max_tokens=9, repetition_penalty=2, **ASKING)
    engine.step()
    before = gpu.replays, gpu.waits, gpu.downloads
    [output] = engine.step().values()
    assert output.logprobs[0].top
    return gpu.replays - before[0], gpu.waits - before[1], gpu.downloads - before[2]


@pytest.mark.parametrize("name", slow_except("qwen2", names=FAMILIES))
@pytest.mark.exhaustive_with("qwen3_next", "gemma4_moe", "gemma3", "phi3", "ministral3", "glm4_moe")
def test_a_family_matches_the_reference(gpu, name):
    family, dtype, changes = FAMILIES[name]
    limits = LIMITS | {"max_num_seqs": 2, "kv_cache_tokens": 128}
    models.check(CUDA, family, dtype, (9, 2), 2, limits, **changes)
    assert gpu.replays


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        pytest.param(name, ranks, marks=[pytest.mark.slow] * (name in LATER))
        for name in [*FAMILIES, "llama", "mistral", "qwen3"]
        for ranks in ([1] if name == "fallback" else [1, 2])  # It cannot be split.
    ],
)
def test_a_decode_replays_a_graph_and_waits_once(gpu, monkeypatch, name, ranks):
    family, _, changes = FAMILIES.get(name, (name, "", SMALL))
    if ranks == 2:
        mirrored = Ranks(0, 2, lambda tensor: [tensor, tensor.clone()])
        monkeypatch.setattr("host.worker.worker.join_group", lambda *_: mirrored)
    config = models.config_of(family, **changes | {"num_key_value_heads": ranks})
    with nullcontext() if family == "fallback" else gpu.idle():  # Its start checks its results.
        engine = Engine(config, kv_cache_tokens=64, **LIMITS)
        assert costs_of_a_decode(gpu, engine) == (1, 1, 1)


@pytest.mark.parametrize("name", ["gemma4", "qwen4_exp"])
@pytest.mark.slow
def test_with_ple_offload_each_replay_reads_its_own_rows(gpu, tiny_checkpoint, name):
    folder, found = tiny_checkpoint(name, **FAMILIES[name][2]), []
    for options in {"device": "cpu"}, {"plugins": ["ple_offload"]}:
        engine = Engine(folder, kv_cache_tokens=64, **LIMITS | options)
        with engine.closing:
            [outputs] = engine.finish([engine.add([4, 2, 9], max_tokens=3, **ASKING)])
            found.append([one.logprobs[0].logprob for one in outputs])
            if "plugins" in options:
                assert gpu.replays == 2
                assert costs_of_a_decode(gpu, engine) == (1, 1, 1)
    assert found[1] == pytest.approx(found[0], abs=1e-4)


def test_a_quantized_checkpoint_stays_packed_and_is_captured(gpu):
    limits = LIMITS | {"kv_cache_tokens": 64}
    models.check(CUDA, "qwen3_moe", "float32", [3], 2, limits, fp8=True, **SMALL)


@pytest.mark.slow
def test_a_padded_graph_matches_the_reference(gpu):
    models.check(CUDA, "mistral", "float32", (6, 2, 1), 4, sliding_window=4, **SMALL)
    assert gpu.replays == 4


@pytest.mark.parametrize("name", slow_except("qwen2", names=["qwen2", "qwen3_5", "fallback"]))
@pytest.mark.exhaustive_with("qwen3_5")
def test_steps_with_several_tokens_of_a_sequence_replay_graphs_too(gpu, name):
    family, _, changes = FAMILIES[name]
    limits = LIMITS | {"max_num_seqs": 2, "max_num_batched_tokens": 16, "kv_cache_tokens": 128}
    models.check(CUDA, family, "float32", (19, 2), 2, limits, **changes)
    assert gpu.replays == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "qwen4_exp", "gemma4"])
@pytest.mark.exhaustive_with("qwen4_exp")
def test_verifying_drafts_replays_a_graph(gpu, name):
    family, _, changes = FAMILIES[name]
    config, found = models.config_of(family, **changes), []
    options = LIMITS | {"max_num_batched_tokens": 16, "kv_cache_tokens": 64, "recurrent_states": 6}
    for device in "cpu", "cuda":
        engine = Engine(config, device=device, dtype="float32", **options)
        if found:  # Two guesses are right, and the third is wrong.
            draft = [*found[0][1:3], found[0][3] + 1]
            drafter = SimpleNamespace(propose=lambda _, limits: [draft[: limits[0]]])  # noqa: B023
            engine.core.drafts.use(drafter, "the test", 259)
        [outputs] = engine.finish([engine.add([4], max_tokens=5, seed=1)])
        found.append([token for one in outputs for token in one.token_ids])
    assert found[0] == found[1]
    assert ([len(one.token_ids) for one in outputs], gpu.replays) == ([1, 3, 1], 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2", "qwen3_5"])
@pytest.mark.exhaustive_with("qwen3_5")
def test_a_draft_model_runs_in_graphs_beside_the_served_one(gpu, tiny_checkpoint, name):
    family, _, changes = FAMILIES[name]
    folder, options = tiny_checkpoint(family, **changes), LIMITS | {"kv_cache_tokens": 64}
    options |= {"speculative_model": str(folder), "device": "cuda", "recurrent_states": 6}
    options["max_num_batched_tokens"] = 16  # The smallest graph with several tokens a sequence.
    with support.Engine(folder, ["speculate"], **options) as engine:
        engine.core.drafts.use(Speculator(2, draft_model_of(engine), float), "the test", 259)
        [outputs] = engine.run(request([4], max_tokens=4, seed=1))
    assert ([len(one.token_ids) for one in outputs], gpu.replays) == ([1, 3], 4)


def test_enforce_eager_captures_nothing(gpu):
    assert costs_of_a_decode(gpu, llama(enforce_eager=True)) == (0, 1, 1)


def test_a_model_that_waits_for_the_gpu_runs_without_graphs(gpu, monkeypatch, caplog):
    forward = Decoder.forward
    monkeypatch.setattr(Decoder, "forward", lambda *args: args[1].tolist() and forward(*args))
    assert costs_of_a_decode(gpu, llama()) == (0, 2, 1)
    assert "Running without CUDA graphs" in caplog.text


@pytest.mark.parametrize(
    ("gib", "given", "budget"), [(24, None, 2048), (80, None, 8192), (80, 512, 512)]
)
def test_the_default_token_budget_suits_the_gpu(gpu, monkeypatch, gib, given, budget):
    monkeypatch.setattr("host.worker.worker.profile_step", lambda *_: None)
    gpu.free = gpu.total = gib * 2**30
    options = {"max_num_batched_tokens": given} if given else {}
    engine = Engine(
        models.config_of("llama", **SMALL), kv_cache_tokens=64, enforce_eager=True, **options
    )
    assert engine.core.scheduler.token_budget == budget


def test_overlapped_decodes_wait_once_a_step(gpu):
    engine = llama(max_num_seqs=3)
    for sampling in models.SAMPLING:
        engine.add([1, 3], max_tokens=4, **sampling)
    engine.step()
    waits = gpu.waits
    assert [len(outputs) for outputs in engine.finish(range(3))] == [3] * 3
    assert (gpu.replays, gpu.waits - waits) == (3, 3)


@pytest.mark.slow
def test_penalties_and_a_restored_state_stay_on_the_device(gpu):
    config = models.config_of("qwen3_5", **HYBRID)
    penalties = {"repetition_penalty": 2, "presence_penalty": 1, "temperature": 0, "max_tokens": 1}
    found = []
    for device in "cuda", "cpu":
        engine = Engine(config, device=device, dtype="float32", kv_cache_tokens=256, **LIMITS)
        found.append([engine.finish([engine.add([4, 5], **penalties)]) for _ in range(2)])
    assert found[0] == found[1]
    assert found[0][1][0][0].cached_tokens == 2


def test_each_step_of_a_constrained_reply_has_its_own_mask(gpu, tiny_checkpoint):
    engine, tokenizer = llama(), Tokenizer(tiny_checkpoint())
    cursor = Grammars(tokenizer.vocabulary(), engine.worker.vocab_size).start('start: "abc"')
    engine.core.add(0, request([4], max_tokens=9), cursor)
    [outputs] = engine.finish([0])
    assert [output.token_ids[0] for output in outputs] == tokenizer.encode("abc")


def test_captured_steps_see_new_weights_from_either_device(gpu, tiny_checkpoint):
    tensors = load_file(tiny_checkpoint(**SMALL) / "model.safetensors")
    found = []
    for device in "cuda", "cpu":
        engine = llama(device=device, dtype="float32", kv_cache_tokens=64)
        update = engine.worker._weights.new_update()
        for name, tensor in tensors.items():
            update.add(name, tensor.to(device) if "mlp" in name else tensor)
        engine.worker._calls.updates.append(update)
        engine.worker.obey(Settle(load=True))
        found.append(engine.finish([engine.add([4], max_tokens=3, temperature=0)]))
    assert found[0] == found[1]
    assert gpu.replays == 3


def test_the_pool_takes_what_is_free_after_the_largest_step(gpu, monkeypatch):
    def lead(self, chunks, announce):
        gpu.free -= 2**17 * sum(chunk.end for chunk in chunks)
        return list

    monkeypatch.setattr(Runner, "lead", lead)
    config = llama().worker.config
    spare = gpu.total * 0.92 - 9 * 2**17
    assert (config.device, config.kv_cache_tokens) == ("cuda", spare // (32 * 128) * 32)
    gpu.free, spare = gpu.total, gpu.total * 0.5 - 9 * 2**17
    config = llama(gpu_memory_utilization=0.5).worker.config
    assert config.kv_cache_tokens == spare // (32 * 128) * 32


def test_what_does_not_fit_is_refused_in_a_line(gpu, monkeypatch):
    huge = models.config_of("llama", hidden_size=2**16, intermediate_size=2**18)
    with pytest.raises(ConfigError, match=r"^the model needs 384.\d GiB, and 0.0 GiB are free on"):
        Engine(huge)

    def overflow(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.\nAnd much more.")

    monkeypatch.setattr("host.worker.worker.profile_step", overflow)
    with pytest.raises(ConfigError, match=r"^the model, a step .* or use more GPUs$"):
        llama()


def test_a_gpu_that_cannot_serve_is_refused_or_passed_over(gpu, monkeypatch, caplog):
    assert select_device("auto", "auto", 0, 1) == CUDA
    assert select_device("auto", "native", 0, 1).type == "cpu"
    with pytest.raises(ConfigError, match="each rank needs a GPU, and this machine has 1"):
        select_device("cuda", "auto", 0, 2)
    monkeypatch.setattr("host.ops.find_spec", lambda _: None)
    with pytest.raises(ConfigError, match=r"^--device cuda: Triton is not installed"):
        select_device("cuda", "auto", 0, 1)
    assert select_device("auto", "auto", 0, 1).type == "cpu"
    assert "Serving on the CPU: Triton is not installed" in caplog.text


@pytest.mark.slow
def test_variants_are_replayed_in_graphs_and_match_the_reference(gpu):
    def run(**options):
        engine = llama(max_num_seqs=2, kv_cache_tokens=128, dtype="float32", **options)
        model, updates = engine.worker._weights, engine.worker._calls.updates
        with model.collecting(updates, print):  # On this thread, which alone has the stand-in.
            model.add_variant("a", random_matrices(model, 0))
        engine.core._executor.settle(load=True)
        for ticket, name in enumerate(["a", None]):
            asked = request([4, 5], variant=name, max_tokens=3, temperature=0, logprobs=0)
            engine.core.add(ticket, asked)
        return engine, [one.logprobs[0].logprob for own in engine.finish([0, 1]) for one in own]

    engine, found = run()
    assert gpu.replays and engine.worker.runner._captured._varied
    assert found == pytest.approx(run(ops="reference")[1], abs=1e-3)
    assert found[:3] != pytest.approx(found[3:], abs=1e-2)
