"""An adapter's folder means what it means in PEFT, or is refused by name."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from hookhost_lora.config import WITHOUT_EFFECT, AdapterConfig
from hookspecs import ConfigError, RequestError
from host.cli.serve import parse_settings
from support import Engine, random_prompt, request
from support.adapters import edit_adapter, save_adapter, with_peft
from support.families import families
from support.oracle import reference, worst_error
from support.variants import call

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's.

PROMPTS = [random_prompt(20), random_prompt(3)]
WEIGHTS = "adapter_model.safetensors"
FIRST = "base_model.model.model.layers.0.self_attn.q_proj"


def require_match(model, adapter, **options):
    with Engine(model, ["lora"], lora_modules=[f"a={adapter}"], **options) as engine:
        assert worst_error(engine, with_peft(model, adapter), PROMPTS, 3, variant="a") < 1e-3
        assert worst_error(engine, reference(model), PROMPTS[:1], 1, variant="a") > 0.03


@pytest.fixture(scope="module")
def model(tiny_checkpoint):
    return tiny_checkpoint(num_hidden_layers=2)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    return save_adapter(model, tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


@pytest.mark.parametrize(
    "config",
    [
        {"use_rslora": True, "r": 19, "lora_alpha": 3},
        {
            "rank_pattern": {"1.mlp.up_proj": 2, "up_proj": 7, "q_proj|k_proj": 1},
            "alpha_pattern": {r"^model\.layers\.0\..*[qv]_proj": 20},
        },
        {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": 1},
        {"target_modules": ["lm_head"]},
    ],
    ids=lambda config: next(iter(config)),
)
def test_a_field_is_honoured(model, tmp_path, config):
    require_match(model, save_adapter(model, tmp_path, **config))


@pytest.mark.parametrize(
    "changes",
    [
        {"target_modules": r".*\.(o|down)_proj", "fan_in_fan_out": True},
        {"exclude_modules": ["k_proj", "model.layers.1.mlp.gate_proj"]},
        {"layers_to_transform": [0], "layers_pattern": "layers"},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_tensors_that_the_config_leaves_out_are_unused(model, adapter, changes):
    require_match(model, edit_adapter(adapter, **changes))


def test_the_reference_back_end_and_a_tied_head(tiny_checkpoint, tmp_path):
    model = tiny_checkpoint(num_hidden_layers=1, tie_word_embeddings=True)
    adapter = save_adapter(model, tmp_path, target_modules=["lm_head", "k_proj", "gate_proj"])
    require_match(model, adapter, ops="reference")


@pytest.mark.parametrize("family", [*families("phi3"), "gpt2"])
def test_a_family_matches_peft(tiny_checkpoint, tmp_path, family):
    model, linear = tiny_checkpoint(family), (torch.nn.Linear, Conv1D)
    layers = [name for name, one in reference(model).named_modules() if isinstance(one, linear)]
    if family in ("qwen3_next", "glm4_moe"):  # PEFT would adapt their routed experts too.
        layers = [name for name in layers if ".mlp." not in name]
    require_match(model, save_adapter(model, tmp_path, target_modules="|".join(layers)))


@pytest.mark.parametrize("factor", [1e-7, 1e6])
def test_factors_beyond_float16_serve_a_16_bit_model(model, saved, adapter, factor):
    tensors = load_file(adapter / WEIGHTS)
    scaled = {n: t * factor if "lora_A" in n else t / factor for n, t in tensors.items()}
    save_file(scaled, adapter / WEIGHTS)
    with Engine(model, ["lora"], lora_modules=[f"a={adapter}"], dtype="float16") as engine:
        assert worst_error(engine, with_peft(model, saved), PROMPTS, 3, variant="a") < 0.03


def test_other_ways_to_save_it_give_the_same_variant(model, saved, adapter):
    torch.save(dict(reversed(load_file(adapter / WEIGHTS).items())), adapter / "adapter_model.bin")
    (adapter / WEIGHTS).unlink()
    file = edit_adapter(adapter, init_lora_weights="gaussian", later=None) / "adapter_config.json"
    file.write_text(file.read_text().replace(", ", ",\r\n"), "utf-8-sig")
    with Engine(model, ["lora"], lora_modules=[f"a={saved}", f"b={adapter}"]) as engine:
        assert engine.core.variants["a"] == engine.core.variants["b"]


REFUSED = {
    "alora_invocation_tokens": [5],
    "arrow_config": {"top_k": 1},
    "bias": "lora_only",
    "init_lora_weights": "pissa_niter_4",
    "kasa_config": {"beta": 1},
    "layer_replication": [[0, 2], [1, 2]],
    "lora_bias": True,
    "megatron_config": {"a": 1},
    "modules_to_save": ["lm_head"],
    "monteclora_config": {"num_samples": 1},
    "peft_type": "IA3",
    "target_parameters": ["experts.down_proj"],
    "task_type": "SEQ_CLS",
    "trainable_token_indices": [0],
    "use_bdlora": {"nblocks": 2},
    "use_dora": True,
    "use_qalora": True,
    "velora_config": {"num_groups": 1},
}


def test_every_field_that_peft_has_is_accounted_for():
    ours = {*AdapterConfig.__struct_fields__, *WITHOUT_EFFECT, *REFUSED}
    assert {field.name for field in dataclasses.fields(LoraConfig)} <= ours


@pytest.fixture(scope="module")
def refusal(model, saved):
    """Tries to replace a loaded adapter, and requires that nothing changes."""
    with Engine(model, ["lora"], lora_modules=[f"a={saved}"]) as engine:

        def state():
            asked = request(PROMPTS[1], variant="a", max_tokens=1, seed=1, logprobs=1)
            return engine.run(asked), {**engine.core.variants}

        def refuse(path):
            with pytest.raises(RequestError, match="the adapter 'a'") as caught:
                call(engine, "lora.load", name="a", path=str(path), replace=True)
            engine.executor.settle(load=True)
            assert (caught.value.status, state()) == (400, before)
            return str(caught.value)

        before = state()
        yield refuse


def test_a_field_is_refused_by_name(refusal, saved, adapter):
    wrong = [("r", 5), ("r", "four"), ("rank_pattern", {"(": 1}), ("from_a_later_peft", True)]
    for field, value in *REFUSED.items(), *wrong, ("init_lora_weights", "olora"):
        shutil.copy(saved / "adapter_config.json", adapter)
        assert f" {field}" in refusal(edit_adapter(adapter, **{field: value})).replace(":", " ")


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"num_hidden_layers": 1}, "it lacks model.layers.1."),
        ({}, "the model has no weight 'model.layers.2."),
        ({"num_hidden_layers": 2, "intermediate_size": 96}, "for another model"),
    ],
)
def test_an_adapter_for_another_model_is_refused(refusal, tiny_checkpoint, tmp_path, other, reason):
    adapter = save_adapter(tiny_checkpoint(**other), tmp_path, target_modules=["up_proj"])
    assert reason in refusal(adapter)


def test_tensors_that_cannot_be_served_are_refused_by_name(refusal, model, adapter, tmp_path):
    good, a, b = load_file(adapter / WEIGHTS), f"{FIRST}.lora_A.weight", f"{FIRST}.lora_B.weight"
    for reason, changes in {
        "NaN": {b: good[b] * torch.nan},
        "lacks the tensor model.layers.0.self_attn.q_proj.lora_A": {a: None},
        "share no rank": {b: good[b][:, :2].contiguous()},
        "all of model.norm.weight": {"base_model.model.model.norm.weight": torch.ones(64)},
    }.items():
        save_file({n: t for n, t in (good | changes).items() if t is not None}, adapter / WEIGHTS)
        assert reason in refusal(adapter)
    table = save_adapter(model, tmp_path / "table", target_modules=["embed_tokens"])
    assert "embed_tokens.lora_embedding_A is not a factor" in refusal(table)


def test_a_wrong_path_or_a_damaged_file_is_explained(refusal, adapter):
    assert f"did you mean {adapter}?" in refusal(adapter.parent)
    assert "is a file" in refusal(adapter / WEIGHTS)
    for path in adapter / "absent", "", "~nobody-here/a", "a\0b":
        assert "does not exist" in refusal(path)
    assert "too long" in refusal("a" * 5000)
    (adapter / WEIGHTS).write_bytes((adapter / WEIGHTS).read_bytes()[:999])
    assert "cannot read" in refusal(adapter)
    (adapter / WEIGHTS).unlink()
    assert f"has no {WEIGHTS}" in refusal(adapter)
    torch.save({"code": Path.cwd}, adapter / "adapter_model.bin")
    assert "UnpicklingError" in refusal(adapter)


def test_the_flag_is_repeated_or_takes_several_as_in_vllm():
    flags = "--plugins", "lora", "--lora-modules", "a=x", "b=runs/lr=3", "--lora-modules", "c=o/r"
    settings = parse_settings([*flags, "model"])
    assert [*settings.plugins["lora"]["lora_modules"]] == ["a=x", "b=runs/lr=3", "c=o/r"]
    assert settings.config.model == "model"
    for value, reason in {"x": "NAME=PATH", "a=": "NAME=PATH", "a=x,a=y": "'a' twice"}.items():
        with pytest.raises(ConfigError, match=reason):
            parse_settings([*flags[:3], value])
    with pytest.raises(ConfigError, match="add --plugins lora"):
        parse_settings(flags[2:4])
