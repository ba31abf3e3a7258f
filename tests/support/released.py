"""Checkpoints as models are released: with the config as it is given, and every tower's tensors."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from hookspecs.testing import tiny


def build_released(raw, folder):
    """Writes random weights for a config.json, and returns transformers' model of them."""
    config = transformers.CONFIG_MAPPING[raw["model_type"]].from_dict(copy.deepcopy(raw))
    auto = "AutoModelForImageTextToText" if "text_config" in raw else "AutoModelForCausalLM"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = getattr(transformers, auto).from_config(config, dtype=torch.float32).eval()
        tiny._randomise(model, raw["model_type"].partition("_")[0])
    model.save_pretrained(folder)
    tiny._byte_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(raw))
    return model


def change_tensors(folder, change):
    """`change` takes the tensors by name, and returns those to store."""
    file = folder / "model.safetensors"
    save_file(
        {n: t.contiguous().clone() for n, t in change(load_file(file)).items()}, f"{file}.new"
    )
    file.with_name(f"{file.name}.new").replace(file)
