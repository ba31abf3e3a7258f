"""Trains an adapter with PEFT, serves it, and compares its logprobs with PEFT's in float32.

Usage: python plugins/lora/measure_accuracy.py [--seconds N] [FLAGS OF host serve]

It trains on this project's manual. Base requests run beside the adapter's, and must have the bits
that a server without the plugin gives them.
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from hookspecs.testing import Server

MANUAL = Path(__file__).parents[2] / "docs"
TOKENS, REPLY, BOUND = 128, 32, 0.03


def train(name: str, tokens: list[int], seconds: float) -> Any:
    torch.manual_seed(0)
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), config)
    optimizer, rng = torch.optim.AdamW(model.parameters(), lr=1e-3), random.Random(0)
    losses, deadline = [], time.monotonic() + seconds
    while time.monotonic() < deadline:
        ids = torch.tensor([tokens[(at := rng.randrange(len(tokens) - TOKENS)) : at + TOKENS]])
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(f"{len(losses)} steps, with a loss of {losses[0]:.2f} first and {losses[-1]:.2f} last")
    return model.eval()


def ask(server: Server, prompt: list[int], model: str | None = None) -> Any:
    fields = {"max_tokens": REPLY, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return server.complete(prompt, model=model, echo=True, logprobs=0, **fields)["choices"][0]


@torch.inference_mode()
def worst_error(model: Any, choices: list[Any]) -> float:
    """Over each token of the prompts and the replies."""
    errors = []
    for choice in choices:
        ids = torch.tensor(choice["prompt_token_ids"] + choice["token_ids"])
        expected = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])
        errors.append(expected[:, 0] - torch.tensor(choice["logprobs"]["token_logprobs"][1:]))
    return float(torch.cat(errors).abs().max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--prompts", type=int, default=6)
    args, flags = parser.parse_known_args()
    encode = partial(AutoTokenizer.from_pretrained(args.model).encode, verbose=False)
    taught, other = (encode((MANUAL / n).read_text("utf-8")) for n in ("plugins.md", "api.md"))
    model = train(args.model, taught, args.seconds)
    prompts = [(taught, other)[n % 2][n * TOKENS :][:TOKENS] for n in range(args.prompts)]

    with TemporaryDirectory() as folder:
        model.save_pretrained(folder, save_embedding_layers=False)
        flags_with_it = *flags, "--plugins", "lora", "--lora-modules", f"tuned={folder}"
        with Server(args.model, *flags_with_it) as server, ThreadPoolExecutor(64) as pool:
            asked = [(prompt, name) for prompt in prompts for name in ("tuned", None)]
            mixed = list(pool.map(lambda one: ask(server, *one), asked))
    with Server(args.model, *flags) as server:
        same = mixed[1::2] == [ask(server, prompt) for prompt in prompts]

    error, effect = worst_error(model, mixed[::2]), worst_error(model, mixed[1::2])
    print(f"The worst error is {error:.4f}. Without the adapter it would be {effect:.2f}.")
    print(f"Base requests {'keep' if same else 'LOSE'} their bits.")
    raise SystemExit(not (same and error < BOUND < effect))


if __name__ == "__main__":
    main()
