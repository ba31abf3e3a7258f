"""Times a hybrid model's prefill, with recurrent checkpoints and without.

The model is four layers of Qwen3.5-2B's shape, with dummy bfloat16 weights and a small vocabulary.
Two engines take turns at new prompts. The one without prefix caching takes no checkpoints.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

from hookspecs.testing import make_request
from host.perf.bench.report import Spread
from host.plugins.discovery import load_plugins
from host.plugins.settings import build_settings
from in_process import InProcess

# fmt: off
MODEL: dict[str, Any] = {
    "model_type": "qwen3_5_text", "dtype": "bfloat16", "vocab_size": 4096,
    "max_position_embeddings": 32_768, "hidden_size": 2048, "intermediate_size": 6144,
    "num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256,
    "linear_num_key_heads": 16, "linear_num_value_heads": 16,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128,
}
# fmt: on


def prefill(engine: InProcess, tokens: int) -> tuple[float, int]:
    """Tokens a second, and the number of forward passes."""
    prompt = random.choices(range(MODEL["vocab_size"]), k=tokens)
    with mock.patch.object(engine.executor, "launch", wraps=engine.executor.launch) as launch:
        engine.core.add(0, make_request(prompt, max_tokens=1))
        began = time.perf_counter()
        while engine.core.num_active:
            engine.core.step()
        return tokens / (time.perf_counter() - began), launch.call_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1000, help="the length of each prompt")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.rounds < 1 or not 1 <= args.tokens < MODEL["max_position_embeddings"]:
        parser.error("--rounds must be at least 1, and --tokens from 1 to 32767")

    options = {"load_format": "dummy", "device": "cpu", "max_num_seqs": 1, "recurrent_states": 16}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        engines = [
            InProcess(
                build_settings(options | {"enable_prefix_caching": on}, load_plugins(())),
                Path(folder),
            )
            for on in (True, False)
        ]
    # The first round is a warm-up, in which the pool of checkpoints gets its memory.
    _, *rounds = ([prefill(one, args.tokens) for one in engines] for _ in range(1 + args.rounds))
    print("| Checkpoints | Forward passes | Tokens/s |\n|---|---|---|")
    for name, results in zip(("With", "Without"), zip(*rounds, strict=True), strict=True):
        rates, passes = zip(*results, strict=True)
        print(f"| {name} | {max(passes)} | {Spread.of(rates).text('')} |")
    ratios = [ours / plain for (ours, _), (plain, _) in rounds]
    print(f"\nWith checkpoints, it runs at {Spread.of(ratios).text('x')} the speed.")


if __name__ == "__main__":
    main()
