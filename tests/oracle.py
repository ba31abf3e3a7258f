"""Compares an engine with transformers."""

import json

import torch
from transformers import AutoModelForCausalLM

from support import request


def worst_error(engine, model, prompts, new_tokens=8):
    """Over each prompt token, each new token, and the five likeliest at every position."""
    asked = [
        request(p, max_tokens=new_tokens, seed=1, logprobs=5, prompt_logprobs=5) for p in prompts
    ]
    errors = []
    for prompt, outputs in zip(prompts, engine.run(*asked), strict=True):
        tokens = prompt + [output.token_ids[0] for output in outputs]
        odds = [*outputs[0].prompt_logprobs, *(output.logprobs[0] for output in outputs)]
        with torch.inference_mode():
            expected = model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
        for row, token, entry in zip(expected, tokens[1:], odds, strict=True):
            errors += [abs(row[id] - value) for id, value in [(token, entry.logprob), *entry.top]]
            errors.append(abs(row.max() - entry.top[0][1]))
    return float(torch.stack(errors).max())


def reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
