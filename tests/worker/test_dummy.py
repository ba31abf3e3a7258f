"""`--load-format dummy`, and the choice of a device."""

import math
import shutil
import sys
from importlib import metadata

import pytest
import torch

from gpu_check import checkout
from gpu_check.engine import Engine as DummyEngine
from gpu_check.models import config_of
from hookspecs import ConfigError
from host.models.weight import Weight
from host.ops import select_device, select_ops
from host.worker.dummy import PERIOD, dummy_weights
from support import Engine
from support.families import FIRST, families


@pytest.mark.parametrize("family", [*families(*FIRST), "fallback"])
@pytest.mark.slow_after(2)
def test_every_family_runs_from_its_config_alike_each_time(family):
    runs = []
    for _ in range(2):
        engine = DummyEngine(config_of(family), kv_cache_tokens=256, threads=1)
        runs += engine.finish([engine.add(engine.prompt(40), max_tokens=8, seed=0, logprobs=0)])
    assert runs[0] == runs[1]
    odds = {output.logprobs[0].logprob for output in runs[0]}
    assert len(odds) == 8
    assert all(map(math.isfinite, odds))
    assert engine.worker.config.dtype == "bfloat16"


def test_gpu_checks_engine_runs_where_the_package_is_not_installed(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path])
    checkout.register(str(tmp_path))
    registered = [*metadata.distributions(path=[str(tmp_path)])]
    monkeypatch.setattr(metadata.Distribution, "discover", lambda **_: iter(registered))
    engine = DummyEngine(config_of("gemma4"), ops="reference", kv_cache_tokens=32, threads=1)
    [[output]] = engine.finish([engine.add([1], max_tokens=1)])
    assert output.finish_reason == "length"


def test_it_keeps_the_configs_type_and_has_another_fingerprint(tiny_checkpoint, tmp_path):
    shutil.copy(tiny_checkpoint() / "config.json", tmp_path)
    dummy, real = Engine(tmp_path, load_format="dummy"), Engine(tiny_checkpoint())
    assert dummy.worker.config.dtype == real.worker.config.dtype == "float32"
    assert dummy.executor.fingerprint != real.executor.fingerprint


def test_a_large_matrix_has_distinct_rows_and_is_the_same_on_every_rank():
    shape = PERIOD // 16, 64
    [(_, whole)], [(_, other)] = (
        dummy_weights({"w": Weight(shape, torch.float32, print, own)})
        for own in [(), (slice(None), slice(32, 64))]
    )
    assert len(whole.unique(dim=0)) == len(whole)
    assert torch.equal(other, whole)


def test_a_plugin_that_reads_the_tables_files_is_refused(tiny_checkpoint):
    with pytest.raises(ConfigError, match="plugin ple_offload reads weight files"):
        Engine(tiny_checkpoint("gemma4"), ["ple_offload"], load_format="dummy")


def test_a_device_and_kernels_that_cannot_run_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("TRITON_INTERPRET")
    assert select_device("auto", "auto", 0, 1).type == "cpu"
    with pytest.raises(ConfigError, match=r"^--device cuda: torch \S+ (sees no|was built without)"):
        select_device("cuda", "auto", 0, 1)
    with pytest.raises(ConfigError, match=r"^--ops native runs only on the CPU"):
        select_device("cuda", "native", 0, 1)
    monkeypatch.setattr("host.ops.find_spec", bool)
    with pytest.raises(ConfigError, match=r"^--ops triton needs a GPU, or TRITON_INTERPRET=1"):
        select_ops("triton", 1)
    monkeypatch.setattr("host.ops.find_spec", lambda _: None)
    with pytest.raises(ConfigError, match=r"^--ops triton: Triton is not installed"):
        select_ops("triton", 1)
