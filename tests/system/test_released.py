"""What users stored with release 8ac5cd0 still opens. That release wrote the files in released/."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from hookspecs import Config
from hookspecs.testing import Server, random_prompt, run_host
from host.cli.serve import parse_settings
from host.plugins.discovery import ADDED_OPTIONS
from support import Engine

RELEASED = Path(__file__).with_name("released")
FINGERPRINTS = json.loads((RELEASED / "fingerprints.json").read_text())
SMALLEST = {"num_hidden_layers": 1, "num_key_value_heads": 1, "head_dim": 4}


def with_fixed_weights(source, folder):
    """Seeded random numbers would differ between processors and versions of torch."""
    file = shutil.copytree(source, folder) / "model.safetensors"
    tensors = load_file(file)
    for number, name in enumerate(sorted(tensors)):
        if (tensor := tensors[name]).is_floating_point():
            values = (torch.arange(tensor.numel()) ** 2 + number) % 61 - 30
            tensors[name] = (values / 128).view(tensor.shape)
    save_file(tensors, file)
    return folder


@pytest.mark.parametrize("family", FINGERPRINTS)
def test_a_family_keeps_the_fingerprint_that_stored_kv_has(tiny_checkpoint, tmp_path, family):
    engine = Engine(with_fixed_weights(tiny_checkpoint(family), tmp_path / "m"), ops="reference")
    assert engine.executor.fingerprint == FINGERPRINTS[family]


def test_a_kv_disk_folder_gives_its_cache_hits(tiny_checkpoint, tmp_path):
    model = with_fixed_weights(tiny_checkpoint(**SMALLEST), tmp_path / "model")
    folder = shutil.copytree(RELEASED / "kv_disk", tmp_path / "kv")
    flags = "--ops=reference", "--threads=1", "--plugins=kv_disk", f"--kv-disk-path={folder}"
    with Server(model, *flags) as server:
        loaded, computed = (
            server.complete(random_prompt(70), max_tokens=1, seed=1, logprobs=0, **salt)
            for salt in ({}, {"cache_salt": "another"})
        )
    assert loaded["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
    ours, theirs = (one["choices"][0]["logprobs"]["token_logprobs"] for one in (loaded, computed))
    assert ours == pytest.approx(theirs, abs=1e-5)


def test_a_config_file_opens():
    settings = parse_settings(["--config", str(RELEASED / "host.toml")])
    assert (settings.config.port, settings.config.response_store_mb) == (8001, 8)
    assert settings.plugins["scheduler_compute_share"]["prefill_compute_share"] == 0.7


def test_a_trace_and_costs_are_simulated():
    files = "--trace", RELEASED / "trace.jsonl", "--costs", RELEASED / "costs.json"
    found = json.loads(run_host("simulate", *files, "--json", "-").stdout)
    recorded = json.loads((RELEASED / "simulated.json").read_text())
    for result in recorded["results"]:
        result["values"] = pytest.approx(result["values"], rel=1e-9)
    assert found == recorded


def test_a_released_plugin_may_have_an_option_of_any_name_that_the_host_has_taken_since():
    released = (RELEASED / "options.txt").read_text().split()
    assert set(Config.__struct_fields__) - set(released) == set(ADDED_OPTIONS)
