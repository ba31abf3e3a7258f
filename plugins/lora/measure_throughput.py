"""Compares sixteen streams over eight adapters with sixteen on a server that has none.

Usage: python plugins/lora/measure_throughput.py [--rounds N] [FLAGS OF host serve]

The adapters have rank 16 on every linear layer, in float32 as PEFT saves them. Each stream sends
128 random tokens and gets 128, as in workload B of `host bench`. A shared machine's speed changes
within seconds, so the two servers take short turns, and each is suspended during the other's.
"""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from hookspecs.testing import Server

ADAPTERS, RANK, STREAMS, TOKENS = 8, 16, 16, 128
TURN_SECONDS = 0.3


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


def stream(server: Server, model: str | None, tokens: int) -> None:
    body = {"model": model, "stream": True, "temperature": 0, "ignore_eos": True}
    body |= {"prompt": random.choices(range(1000, 20_000), k=tokens), "max_tokens": tokens}
    reply = server.http.post("/v1/completions", json=body)
    assert '"finish_reason":"length"' in reply.text, reply.text


def throughputs(loads: dict[Server, list[str | None]], tokens: int) -> list[float]:
    """Each server's, for a stream to each of its models. Only the time of its own turns counts."""
    seconds, streams = dict.fromkeys(loads, 0.0), {}
    engines = {server: server.ranks[0] for server in loads}
    with ThreadPoolExecutor(len(loads) * STREAMS) as pool, ExitStack() as at_the_end:
        for engine in engines.values():
            at_the_end.callback(engine.resume)
        left = list(loads)
        while left:
            server, began = left.pop(0), time.perf_counter()
            engines[server].resume()
            if server not in streams:
                streams[server] = [pool.submit(stream, server, m, tokens) for m in loads[server]]
            if wait(streams[server], TURN_SECONDS).not_done:
                engines[server].suspend()
                left.append(server)
            seconds[server] += time.perf_counter() - began
    for future in chain(*streams.values()):
        future.result()
    return [STREAMS * tokens / seconds[server] for server in loads]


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
            names = [str(number % ADAPTERS) for number in range(STREAMS)]
            loads = {plain: [None] * STREAMS, adapted: names}
            throughputs(loads, 4)
            rounds = [throughputs(loads, TOKENS) for _ in range(args.rounds)]
    base, ours = ([one[at] for one in rounds] for at in range(2))
    print(f"Without the plugin: {spread(base, 0)} tokens/s")
    print(f"Over eight adapters: {spread(ours, 0)} tokens/s")
    print(f"Ratio: {spread([one[1] / one[0] for one in rounds], 2)}")


if __name__ == "__main__":
    main()
