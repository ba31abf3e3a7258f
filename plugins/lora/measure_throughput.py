"""Compares sixteen streams over eight adapters with sixteen on a server that has none.

Usage: python plugins/lora/measure_throughput.py [--rounds N] [FLAGS OF host serve]

The adapters have rank 16 on every linear layer, in float32 as PEFT saves them. Each stream sends
128 random tokens and gets 128, as in workload B of `host bench`.
"""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from hookspecs.testing import Server

ADAPTERS, RANK, STREAMS, TOKENS = 8, 16, 16, 128


def save_adapters(model: str, folder: Path) -> list[str]:
    """Returns the values of --lora-modules."""
    config = LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    for number in range(ADAPTERS):
        for name, weight in adapted.named_parameters():
            if "lora_" in name:
                weight.data.normal_(std=0.02)
        adapted.save_pretrained(folder / str(number), save_embedding_layers=False)
    return [f"{number}={folder / str(number)}" for number in range(ADAPTERS)]


def throughput(server: Server, models: list[str | None], tokens: int = TOKENS) -> float:
    def stream(number: int) -> int:
        body = {"model": models[number % len(models)], "stream": True, "temperature": 0}
        body |= {"prompt": random.choices(range(1000, 20_000), k=tokens), "max_tokens": tokens}
        reply = server.http.post("/v1/completions", json=body | {"ignore_eos": True})
        assert '"finish_reason":"length"' in reply.text, reply.text
        return tokens

    with ThreadPoolExecutor(STREAMS) as pool:
        began = time.perf_counter()
        return sum(pool.map(stream, range(STREAMS))) / (time.perf_counter() - began)


def spread(values: list[float], digits: int) -> str:
    middle, least, most = (f"{f(values):.{digits}f}" for f in (statistics.median, min, max))
    return f"{middle} ({least} to {most})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    args, flags = parser.parse_known_args()
    with TemporaryDirectory() as folder:
        modules = ",".join(save_adapters(args.model, Path(folder)))
        with (
            Server(args.model, *flags) as plain,
            Server(args.model, *flags, "--plugins", "lora", "--lora-modules", modules) as adapted,
        ):
            loads = {
                "no plugin": (plain, [None]),
                "eight adapters": (adapted, [*map(str, range(ADAPTERS))]),
                "the base, beside them": (adapted, [None]),
            }
            for load in loads.values():
                throughput(*load, tokens=4)
            rounds = [[throughput(*load) for load in loads.values()] for _ in range(args.rounds)]
    for at, name in enumerate(loads):
        rates, ratios = [one[at] for one in rounds], [one[at] / one[0] for one in rounds]
        print(f"{name}: {spread(rates, 0)} tokens/s, {spread(ratios, 2)} times the first")


if __name__ == "__main__":
    main()
