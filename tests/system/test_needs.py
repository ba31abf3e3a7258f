"""What `make serve` installs."""

import runpy
import subprocess

import pytest

from surface.source import ROOT, projects

everything = runpy.run_path(ROOT / "scripts/needs.py")["needs"]
CLAIMANTS = ["plugins/gguf", "plugins/pooling", "plugins/quantized", "plugins/vision"]


def needs(*arguments):
    return [part for part in everything(*arguments) if part not in CLAIMANTS]


def test_the_plugins_that_claim_models_always_come():
    assert everything([], False) == CLAIMANTS


@pytest.mark.parametrize(
    ("line", "has_gpu", "expected"),
    [
        ("", False, []),
        ("", True, ["triton"]),
        ("--device cpu", True, []),
        ("--ops=native", True, []),
        ("--ops triton", False, ["triton"]),
        ("models/kv_nixl --served-model-name worker_ext", False, []),
        ("M --plugins kv-nixl,mine --plugins=kv_disk", False, ["kv_nixl", "kv_disk"]),
        ("--plugins gemma4 --config", False, []),
        ("--config no/such.toml --plugins", False, []),
    ],
)
def test_the_arguments_and_the_machine_decide(line, has_gpu, expected):
    assert [part.rpartition("/")[2] for part in needs(line.split(), has_gpu)] == expected


@pytest.mark.parametrize(
    "text", ["[plugins.kv-nixl]\r\n", 'plugins = ["kv_nixl"]', '\ufeffplugins = "mine, kv_nixl"']
)
def test_a_config_file_names_plugins_unless_the_flag_does(tmp_path, text):
    (path := tmp_path / "host.toml").write_text(text)
    assert needs(["--config", str(path)], False) == ["plugins/kv_nixl"]
    assert needs([f"--config={path}", "--plugins=worker_ext"], False) == ["plugins/worker_ext"]


def test_the_makefile_can_install_each_part_alone(tmp_path):
    every = ",".join(f.name for f in projects("plugins/*") | projects("examples/plugins/*"))
    parts = everything(["--plugins", every], True)
    assert len(parts) == len((ROOT / "requirements.txt").read_text().splitlines())
    for part in parts:
        command = ["make", "--dry-run", f"DONE={tmp_path}", f"{tmp_path}/{part}"]
        printed = subprocess.check_output(command, cwd=ROOT, text=True)
        assert printed.count("pip install") == 2
        assert part in printed.rpartition("pip install")[2].splitlines()[0]
