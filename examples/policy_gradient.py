"""Teach a tiny random model to write digits: sample from a server, learn, and push the weights.

    python examples/policy_gradient.py [STEPS]

It builds the model and starts the server by itself, and needs no network.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, logging

from hookhost_worker_ext.sender import WeightSender
from hookspecs.testing import Server
from hookspecs.testing.tiny import build_tiny

PROMPT, SAMPLES, LENGTH = "Count: ", 32, 8


def train(server: Server, folder: Path, steps: int) -> Iterator[float]:
    """REINFORCE with the batch's mean as its baseline. Yields each step's mean reward."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    asked = {"n": SAMPLES, "max_tokens": LENGTH, "ignore_eos": True, "return_token_ids": True}
    with WeightSender(server.url) as sender:
        for step in range(steps):
            choices = server.complete(PROMPT, seed=step * SAMPLES, **asked)["choices"]
            digits = [sum(letter in "0123456789" for letter in c["text"]) for c in choices]
            rewards = torch.tensor(digits) / LENGTH

            tokens = torch.tensor([c["prompt_token_ids"] + c["token_ids"] for c in choices])
            odds = model(tokens[:, :-1]).logits[:, -LENGTH:].log_softmax(-1)
            logprobs = odds.gather(-1, tokens[:, -LENGTH:, None]).sum(dim=(1, 2))
            loss = -((rewards - rewards.mean()) * logprobs).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            sender.push(model.state_dict(), version=str(step + 1))
            yield float(rewards.mean())


def main() -> None:
    steps = int(sys.argv[1]) if sys.argv[1:] else 12
    torch.set_num_threads(1)  # The server has the cores.
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as temp:
        folder = build_tiny("llama", Path(temp))
        with Server(folder, "--plugins", "worker_ext", "--admin") as server:
            for step, reward in enumerate(train(server, folder, steps), start=1):
                print(f"step {step}: reward {reward:.3f}", flush=True)


if __name__ == "__main__":
    main()
