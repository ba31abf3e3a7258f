"""The Triton kernels without a GPU: interpreted against the reference, and compiled."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from gpu_check import compare, encoders, kernels, matmuls, models, recurrent
from gpu_check.engine import Engine
from hookspecs.testing import Server
from host.ops import select_ops
from host.ops.device import CPU

pytest.importorskip("triton")
pytestmark = pytest.mark.triton

TESTS = Path(__file__).parent
CHECKS = kernels.CHECKS | matmuls.CHECKS | recurrent.CHECKS | encoders.CHECKS
SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}
SLOW = "attention, ", "indexer", "packed, mixed parts", "convolution"
QUICK = "attention, window"


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.slow] * (n.startswith(SLOW) and n != QUICK))
        for n in CHECKS
    ],
)
def test_a_kernel_matches_the_reference(name):
    assert CHECKS[name](select_ops("triton", 1))


@pytest.mark.parametrize(
    "name", ["linear in torch.bfloat16", "delta rule in torch.float32", "logprobs"]
)
def test_a_batch_invariant_kernel_matches_the_reference(name):
    assert CHECKS[name](select_ops("triton", 1, invariant=True))


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(one, marks=[pytest.mark.slow] * (one != "qwen3_moe"))
        for one in models.INVARIANT
    ],
)
@pytest.mark.exhaustive_with("gemma4", "qwen4_exp", "glm4_moe", "gpt_oss", "lfm2")
def test_batch_invariant_gives_equal_bits_alone_cached_batched_and_chunked(family, monkeypatch):
    # The interpreter's products go through BLAS, whose rounding depends on a row's place in a tile.
    monkeypatch.setattr("numpy.matmul", lambda a, b, dtype: (a[..., None] * b).sum(1, dtype))
    other = {"gemma4": "sliding_attention", "gpt_oss": "sliding_attention", "lfm2": "conv"}
    layers = [other.get(family, "linear_attention"), "full_attention"]
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    if family not in ("llama", "qwen3_moe"):
        shape |= {"num_hidden_layers": 2, "layer_types": layers, "num_kv_shared_layers": 0}
    assert models.invariance(CPU, family, "float32", **shape)


def test_a_check_fails_on_one_nan():
    one = torch.ones(1)
    with pytest.raises(AssertionError, match="error is nan"):
        compare.compare([(one, one), (one * torch.nan, one)])


@pytest.mark.slow
def test_kernels_compile_once_for_all_batches_and_fit_shared_memory():
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "PYTHONPATH": str(TESTS.parents[1] / "benchmarks"),
    }
    command = [sys.executable, TESTS / "compile_kernels.py"]
    compiled = json.loads(subprocess.check_output(command, env=environment))
    assert all(shared <= SHARED_BYTES[target] for target, _, shared in compiled)
    # Each kernel has a form for each set of constants, and none for the size of a batch. Attention
    # has two for each of two layers, for decodes and for the rest, and a matmul has a few tilings.
    expected = dict.fromkeys(["blend", "add", "match", "log_softmax", "sample", "route"], 1)
    expected |= dict.fromkeys(["convolution", "tail", "step", "prepare", "scan", "group"], 1)
    expected |= dict.fromkeys(["store", "score", "pick", "combine"], 1)
    expected |= {"shrink": 1, "expand": 1}
    expected |= {"norm": 3, "activation": 5, "finish": 3, "rope": 2, "attention": 4, "merge": 2}
    expected |= {"matmul": 16, "unpack": 3, "layer_norm": 1, "encoder_attention": 2}
    for target in SHARED_BYTES:
        names = (name.removesuffix("_kernel") for own, name, _ in compiled if own == target)
        assert Counter(names) == expected


@pytest.mark.slow
def test_a_server_runs_a_bare_config_through_them(tmp_path):
    config = models.config_of("qwen3", num_hidden_layers=1, dtype="float32", vocab_size=1000)
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = "--device", "cpu", "--ops", "triton", "--load-format", "dummy", "--threads", "1"
    with Server(tmp_path, *flags) as server:
        assert "ops triton (interpreted)" in server.log
        reply = server.complete("Hi", max_tokens=4, temperature=0, return_token_ids=True)
    [choice], reference = reply["choices"], Engine(config, ops="reference", kv_cache_tokens=64)
    ticket = reference.add(choice["prompt_token_ids"], max_tokens=4, temperature=0)
    assert choice["token_ids"] == [one.token_ids[0] for one in reference.finish([ticket])[0]]
    assert f"<{max(choice['token_ids'])}>" in choice["text"]


@pytest.mark.exhaustive
def test_gpu_check_runs_from_the_checkout():
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", "ARGS=--tiny streams speed"]
    printed = subprocess.check_output(command, cwd=TESTS.parents[1], text=True)
    assert "times transformers' generate" in printed
    assert "2 of 2 checks passed" in printed
