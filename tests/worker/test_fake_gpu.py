"""The code that `--device cuda` runs, on a stand-in for the device."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from gpu_check import models
from gpu_check.engine import Engine
from hookspecs import ConfigError, TableSpec
from host.engine.structured.constraints import Grammars
from host.frontend.tokenizer import Tokenizer
from host.models.parallel import Ranks
from host.ops import select_device
from host.worker.offload import ProvidedRows
from host.worker.orders import Settle
from host.worker.runner import Runner
from support import request

fake_gpu = pytest.importorskip("fake_gpu", exc_type=ModuleNotFoundError)
pytestmark = pytest.mark.triton

CUDA = fake_gpu.CUDA
# The interpreter's time grows with the layers and the heads.
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
HYBRID = SMALL | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
GEMMA = SMALL | {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
GEMMA |= {"num_kv_shared_layers": 1}
EXPERTS = {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 1}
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


@pytest.mark.parametrize(
    ("family", "dtype", "changes", "captured"),
    [
        ("qwen2", "bfloat16", SMALL, True),
        ("qwen3_moe", "float32", SMALL, False),
        ("gemma4", "float32", GEMMA, True),
        ("gemma4", "bfloat16", GEMMA | EXPERTS | {"moe_intermediate_size": 8}, False),
        ("qwen3_5", "bfloat16", HYBRID, False),
        ("qwen4_exp", "float32", HYBRID | {"indexer_budget": 4}, False),
        ("fallback", "bfloat16", SMALL, False),
    ],
)
def test_a_family_matches_the_reference(gpu, family, dtype, changes, captured):
    limits = LIMITS | {"max_num_seqs": 2, "kv_cache_tokens": 128}
    models.check(CUDA, family, dtype, (9, 2), 2, limits, **changes)
    assert bool(gpu.replays) == captured


def test_a_padded_graph_matches_the_reference(gpu):
    models.check(CUDA, "mistral", "float32", (6, 2, 1), 4, sliding_window=4, **SMALL)
    assert gpu.replays == 6


def test_a_split_model_stays_on_the_device_and_is_not_captured(gpu, monkeypatch):
    mirrored = Ranks(0, 2, lambda tensor: [tensor, tensor.clone()])
    monkeypatch.setattr("host.worker.worker.join_group", lambda *_: mirrored)
    models.check(CUDA, "llama", "float32", [2], 2, LIMITS, num_hidden_layers=1)
    assert not gpu.replays


def test_decoding_replays_graphs_and_never_waits_for_the_queue(gpu):
    engine = llama(max_num_seqs=3)
    for sampling in models.SAMPLING:
        engine.add([1, 3], max_tokens=4, **sampling)
    engine.step()
    waits = gpu.waits
    assert [len(outputs) for outputs in engine.finish(range(3))] == [3] * 3
    assert (gpu.replays, gpu.waits) == (3, waits)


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


def test_a_provider_fills_pinned_memory_of_the_host(gpu, monkeypatch):
    monkeypatch.delattr(torch.cuda, "synchronize")  # It would wait for plugins' streams too.
    places = []

    def gather_into(out):
        places.append(fake_gpu.place(out.fill_(7)))

    provider = SimpleNamespace(
        prefetch=lambda ids: places.append(fake_gpu.place(ids)), gather_into=gather_into
    )
    table = TableSpec(name="", rows=9, width=2, dtype=torch.half, tensors=[], max_rows_per_step=4)
    rows = ProvidedRows(provider, table, CUDA)
    rows.prefetch(torch.arange(3, device=CUDA))
    taken = rows.take()
    assert (places, taken.device, taken.tolist()) == (["host", "pinned"], CUDA, [[7, 7]] * 3)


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
