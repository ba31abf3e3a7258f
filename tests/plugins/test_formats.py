"""The hooks for weight formats, with a format that can hold any mix of quantized matrices."""

import shutil
from dataclasses import replace
from itertools import cycle

import pytest
import torch
from safetensors.torch import load_file, save_file

from gpu_check.quantized import random_matrix
from hookspecs import ConfigError, RequestError
from hookspecs.checkpoints import QuantizedMatrix
from hookspecs.testing.suites import CheckpointSuite
from host.cli.serve import parse_settings
from host.runtime.launcher import Launcher
from support import Engine, random_prompt, request
from support.oracle import edit_config

pytestmark = pytest.mark.usefixtures("samples")

MIXED = ["two levels", "halves", "scattered", "float8", None, "zeros"]
Q_PROJ, NORM = "model.layers.0.self_attn.q_proj.weight", "model.norm.weight"


def convert(plain, folder, forms=MIXED, change=lambda tensors: None):
    """Writes `folder/m.bundle`, the source `folder/source`, and their values in `folder/plain`."""
    tensors, forms = load_file(plain / "model.safetensors"), cycle(forms)
    for seed, (name, tensor) in enumerate(sorted(tensors.items())):
        if tensor.ndim == 2 and tensor.shape[1] % 32 == 0 and (form := next(forms)):
            matrix = random_matrix(form, *tensor.shape, seed)
            size = float(tensor.std() / matrix.dequantize().std())
            offsets = None if matrix.offsets is None else matrix.offsets * size
            tensors[name] = replace(matrix, scales=matrix.scales * size, offsets=offsets)
    values = {
        n: t.dequantize() if isinstance(t, QuantizedMatrix) else t for n, t in tensors.items()
    }
    save_file(values, shutil.copytree(plain, folder / "plain") / "model.safetensors")
    change(tensors)
    files = {
        file.name: file.read_text() for file in plain.iterdir() if "safetensors" not in file.name
    }
    torch.save({"files": files, "tensors": tensors}, folder / "m.bundle")
    ignored = shutil.ignore_patterns("*.safetensors")
    source = shutil.copytree(plain, folder / "source", ignore=ignored)
    (source / "weights").symlink_to(folder / "m.bundle")
    return source


def logprobs(engine):
    [[output]] = engine.run(request(random_prompt(60), max_tokens=0, prompt_logprobs=0))
    return torch.tensor([one.logprob for one in output.prompt_logprobs])


@pytest.mark.slow
class TestConformance(CheckpointSuite):
    plugin = "bundle"

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, samples, tiny_checkpoint, tmp_path_factory):
        return convert(tiny_checkpoint(), tmp_path_factory.mktemp("bundle")).parent / "m.bundle"

    @pytest.fixture(scope="class")
    @classmethod
    def dequantized(cls, model):
        return model.parent / "plain"


@pytest.mark.parametrize(
    "family", ["qwen2", "qwen3_moe", "qwen3_5", "gemma4", "qwen4_exp", "olmo2"]
)
@pytest.mark.slow_after(1)
def test_every_family_runs_quantized_matrices(tiny_checkpoint, tmp_path, family):
    wide = {"hidden_size_per_layer_input": 16} if family == "gemma4" else {}
    with Engine(convert(tiny_checkpoint(family, **wide), tmp_path), ["bundle"]) as engine:
        errors = (logprobs(engine) - logprobs(Engine(tmp_path / "plain"))).abs()
    assert errors.median() < 0.05  # A near tie may choose another expert or position.


@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5", "gemma4"])
@pytest.mark.exhaustive_after(1)
def test_the_triton_kernels_run_them_as_they_are(tiny_checkpoint, tmp_path, family, caplog):
    wide = {"hidden_size_per_layer_input": 16} if family == "gemma4" else {}
    source = convert(tiny_checkpoint(family, **wide), tmp_path)
    with Engine(source, ["bundle"], ops="triton") as engine:
        assert (logprobs(engine) - logprobs(Engine(tmp_path / "plain"))).abs().max() < 0.002
    assert "Dequantizing" not in caplog.text


def test_a_back_end_without_the_kernels_dequantizes_and_says_so(tiny_checkpoint, tmp_path, caplog):
    with Engine(convert(tiny_checkpoint(), tmp_path), ["bundle"], ops="reference") as engine:
        assert logprobs(engine).equal(logprobs(Engine(tmp_path / "plain", ops="reference")))
    assert "Dequantizing the checkpoint, which ops reference cannot run" in caplog.text


def test_one_code_changes_the_fingerprint(tiny_checkpoint, tmp_path):
    def fingerprint(name, change):
        source = convert(tiny_checkpoint(), tmp_path / name, ["zeros"], change)
        with Engine(source, ["bundle"]) as engine:
            return engine.executor.fingerprint

    def flip(tensors):
        tensors[Q_PROJ].codes[5, 5] ^= 1

    assert fingerprint("a", len) == fingerprint("b", len) != fingerprint("c", flip)


def test_an_update_of_a_quantized_weight_is_refused_by_name(tiny_checkpoint, tmp_path):
    with Engine(convert(tiny_checkpoint(), tmp_path, ["zeros"]), ["bundle"]) as engine:
        update, before = engine.worker._weights.new_update(), logprobs(engine)
        with pytest.raises(RequestError, match=f"{Q_PROJ} is quantized"):
            update.add(Q_PROJ, torch.zeros(128, 64))
        update.add(NORM, torch.ones(64))
        update.load()
        assert not logprobs(engine).equal(before)


def test_a_plugin_s_wrong_matrix_names_it_and_the_tensor(tiny_checkpoint, tmp_path):
    def spoil(tensors):
        tensors[Q_PROJ] = replace(tensors[Q_PROJ], bits=2)

    with pytest.raises(ConfigError, match=f"bundle failed in reading the tensor {Q_PROJ}.*below"):
        Engine(convert(tiny_checkpoint(), tmp_path, ["zeros"], spoil), ["bundle"])


@pytest.mark.parametrize("name", ["m.bundle", "m-BUNDLE"])
def test_a_claimant_that_was_kept_out_is_named(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(ConfigError, match="is for plugin bundle, which --no-auto-plugins leaves"):
        Launcher(parse_settings([str(tmp_path / name), "--no-auto-plugins"]))


def test_dummy_weights_need_only_a_quantized_model_s_config(tiny_checkpoint, tmp_path):
    shutil.copy(tiny_checkpoint() / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "awq"})
    assert logprobs(Engine(tmp_path, load_format="dummy")).isfinite().all()


def test_it_is_not_quantized_twice(tiny_checkpoint, tmp_path):
    with pytest.raises(ConfigError, match="quantized already; leave out --quantization"):
        Engine(convert(tiny_checkpoint(), tmp_path), ["bundle"], quantization="int8")
