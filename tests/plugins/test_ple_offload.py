"""ple_offload on an engine in this process, with real table processes."""

import math
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from hookhost_ple_offload import child, provider
from hookhost_ple_offload.options import PleOptions
from hookspecs import ConfigError, EngineError, RequestError
from hookspecs.testing import wait_until
from support import Engine, random_prompt, request

ASKED = [
    request([*random_prompt(length), 2, 9], max_tokens=5, seed=1, logprobs=2)
    for length in (0, 5, 31, 70, 150, 150)
]
TWO_TABLES = {"layer_types": ["linear_attention", "full_attention"] * 2, "ple_layer_ids": [1, 3]}


def answers(engine):
    return [[(o.token_ids, o.logprobs) for o in outputs] for outputs in engine.run(*ASKED)]


def offloaded(folder, **options):
    return Engine(folder, plugins=["ple_offload"], max_num_batched_tokens=64, **options)


def reports_memory(engine, process):
    return engine.metrics.value("ple_table_memory_bytes") == process.memory_info().rss > 0


@pytest.fixture(autouse=True)
def nothing_is_left():
    before = psutil.Process().children()
    yield
    assert psutil.Process().children() == before


@pytest.fixture
def copy(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint("qwen4_exp"), tmp_path / "a copy")


def rewrite(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors, sorted(name for name in tensors if ".ngram_embedding." in name))
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("storage", ["ram", "disk"])
@pytest.mark.parametrize(
    ("family", "config", "dtype"),
    [("gemma4", {}, "auto"), ("qwen4_exp", {}, "bfloat16"), ("qwen4_exp", TWO_TABLES, "auto")],
)
@pytest.mark.slow_after(2)
def test_the_bits_are_those_of_a_run_without_it(tiny_checkpoint, family, config, dtype, storage):
    folder, before = tiny_checkpoint(family, **config), {*psutil.Process().children()}
    with offloaded(folder, dtype=dtype, ple_storage=storage) as engine:
        assert answers(engine) == answers(Engine(folder, dtype=dtype))
        rows, hits = (engine.metrics.value(f"ple_{n}_total") for n in ("rows", "cache_hits"))
        assert 0 < hits <= rows
        assert (hits == rows) == (storage == "ram")
        [table] = {*psutil.Process().children()} - before
        wait_until(lambda: reports_memory(engine, table), 60)
    assert not any("phase shutdown" in failure for failure in engine.failures)


@pytest.mark.parametrize("storage", ["ram", "disk"])
@pytest.mark.parametrize("form", ["float16", "one scale", "a scale a row"])
@pytest.mark.slow_after(1)
def test_narrow_tables_match_the_dequantised_reference(copy, tmp_path, form, storage):
    reference = shutil.copytree(copy, tmp_path / "dequantised")
    wide = {}

    def narrow(tensors, shards):
        sizes = [len(tensors[name]) for name in shards]
        scale = 0.5 + torch.rand(sum(sizes) if form == "a scale a row" else 1)
        for name, own in zip(shards, scale.expand(sum(sizes)).split(sizes), strict=True):
            fp8 = form != "float16"
            tensors[name] = tensors[name].to(torch.float8_e4m3fn if fp8 else torch.float16)
            wide[name] = tensors[name].float() * (own[:, None] if fp8 else 1)
        if form != "float16":
            tensors[shards[0].replace("shard_0.weight", "weight_scale")] = scale

    rewrite(copy, narrow)
    rewrite(reference, lambda tensors, _: tensors.update(wide))
    with offloaded(copy, ple_storage=storage) as engine:
        assert answers(engine) == answers(Engine(reference))


@pytest.mark.parametrize("phase", ["config", "load", "attach"])
@pytest.mark.parametrize("kind", ["raise", "stall", "kill"])
@pytest.mark.slow_after(2)
def test_a_fault_at_the_start_stops_it(tiny_checkpoint, phase, kind):
    reason = {"raise": "injected", "stall": "--ple-startup-timeout", "kill": "died"}[kind]
    options = {"ple_fault": f"{phase}:{kind}", "ple_startup_timeout": 2 if kind == "stall" else 60}
    with pytest.raises(
        ConfigError, match=f"plugin ple_offload: phase {phase}, step 0, rank 0: .*{reason}"
    ):
        offloaded(tiny_checkpoint("gemma4"), **options)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("raise", "injected"),
        ("stall", "--ple-step-timeout"),
        ("kill", "died"),
        ("garble", "nonsense"),
    ],
)
def test_a_fault_in_a_step_gives_no_token(tiny_checkpoint, kind, reason):
    options = {"ple_fault": f"gather:{kind}:3:0", "ple_step_timeout": 1 if kind == "stall" else 60}
    with offloaded(tiny_checkpoint("gemma4"), **options) as engine:
        with pytest.raises(EngineError):
            engine.run(ASKED[0])
        assert engine.failures[0].startswith("plugin ple_offload: phase gather, step 3, rank 0: ")
        assert reason in engine.failures[0]


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("raise", "failed: RuntimeError: an injected fault"),
        ("stall", "did not stop within 1 s"),
        ("kill", "died"),
        ("garble", "failed: ValueError: nonsense"),
    ],
)
def test_a_fault_at_shutdown_is_a_failure(tiny_checkpoint, kind, reason, monkeypatch):
    monkeypatch.setattr(child, "STOP_SECONDS", 1 if kind == "stall" else 60)
    with offloaded(tiny_checkpoint("gemma4"), ple_fault=f"shutdown:{kind}") as engine:
        assert engine.run(ASKED[0])
    assert f"plugin ple_offload: phase shutdown, rank 0: the table process {reason}" in (
        engine.failures
    )


def test_a_file_that_changes_on_disk_stops_the_engine(copy):
    with offloaded(copy, ple_storage="disk") as engine:
        os.truncate(copy / "model.safetensors", 1000)
        with pytest.raises(EngineError, match="is cut short"):
            engine.run(ASKED[1])


def test_mistakes_are_refused_by_name(tiny_checkpoint, copy, monkeypatch):
    with pytest.raises(ConfigError, match="has no per-layer embedding table"):
        offloaded(tiny_checkpoint())
    for seconds in 0, -1, float("inf"), 1e9:
        with pytest.raises(ConfigError, match="--ple-step-timeout"):
            offloaded(copy, ple_step_timeout=seconds)
    with pytest.raises(ValueError, match="--ple-fault"):
        PleOptions(ple_fault="monitor:stall")
    rewrite(copy, lambda tensors, shards: tensors.pop(shards[2]))
    with pytest.raises(ConfigError, match=r"lacks the tensor .*shard_2"):
        offloaded(copy)

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(provider.os, "posix_fallocate", full)
    with pytest.raises(ConfigError, match="too little shared memory"):
        offloaded(tiny_checkpoint("gemma4"))


def test_beside_a_connector_the_fingerprint_is_that_of_a_worker_with_its_own_table(copy):
    with Engine(copy, plugins=["ple_offload", "kv_nixl"], dtype="bfloat16") as engine:
        assert engine.executor.fingerprint == Engine(copy, dtype="bfloat16").executor.fingerprint


def test_an_update_cannot_change_an_offloaded_table(copy):
    with offloaded(copy) as engine, pytest.raises(RequestError, match="held by a plugin"):
        engine.worker._weights.new_update().add_folder(copy)


@contextmanager
def table_process(folder, *flags):
    with tempfile.TemporaryDirectory() as temp:
        path = Path(temp, "table.sock")
        command = [
            Path(sys.executable).with_name("hookhost-ple-table"),
            folder,
            "--ple-socket",
            path,
        ]
        with subprocess.Popen([*command, *flags]) as process:
            try:
                wait_until(path.is_socket, 60)
                yield process, path, command
            finally:
                process.kill()
        wait_until(lambda: not path.exists(), 60)


@pytest.mark.parametrize("storage", ["ram", "disk"])
def test_replicas_share_a_table_and_one_s_mistakes_are_its_own(tiny_checkpoint, copy, storage):
    folder = tiny_checkpoint("qwen4_exp")
    expected = answers(Engine(folder))
    with (
        table_process(folder, "--ple-storage", storage) as (process, path, command),
        offloaded(folder, ple_socket=path) as first,
    ):
        with offloaded(copy, ple_socket=path) as second, pytest.MonkeyPatch.context() as patch:
            assert answers(first) == answers(second) == expected
            check = provider.wire.check_ids
            patch.setattr(
                provider.wire, "check_ids", lambda ids, rows: check(ids, rows) or ids.fill(rows)
            )
            with pytest.raises(EngineError, match="outside the table"):
                second.run(request([5, 6, 7], max_tokens=1))

        rewrite(copy, lambda tensors, shards: tensors[shards[1]][7].add_(1))
        with pytest.raises(ConfigError, match="fingerprint"):
            offloaded(copy, ple_socket=path)
        with pytest.raises(ConfigError, match="another model"):
            offloaded(tiny_checkpoint("gemma4"), ple_socket=path)
        assert (
            "another process listens"
            in subprocess.run(command, capture_output=True, text=True).stderr
        )
        assert answers(first) == expected
        wait_until(lambda: reports_memory(first, psutil.Process(process.pid)), 60)
        process.kill()
        assert "phase idle" in wait_until(lambda: first.failures, 60)[0]
        process.wait()
        assert math.isnan(first.metrics.value("ple_table_memory_bytes"))


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--ple-fault=shutdown:raise"], 1)])
def test_a_shared_table_process_s_exit_status_tells_of_a_fault(tiny_checkpoint, flags, status):
    with table_process(tiny_checkpoint("gemma4"), *flags) as (process, _, _):
        process.terminate()
        assert process.wait(60) == status
