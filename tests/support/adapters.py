"""LoRA adapters that PEFT itself writes."""

import json

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from support.oracle import reference


def save_adapter(model, folder, seed=0, **config):
    """Its values are random, and large enough to change a tiny model's every answer."""
    config = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | config
    adapted = get_peft_model(reference(model), LoraConfig(**config))
    seeded = torch.Generator().manual_seed(seed)
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            weight.data.normal_(std=0.3 * weight.shape[-1] ** -0.5, generator=seeded)
    adapted.save_pretrained(folder)
    return folder


def edit_adapter(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


def with_peft(model, adapter):
    return PeftModel.from_pretrained(reference(model), adapter)
