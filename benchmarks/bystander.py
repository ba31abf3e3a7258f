"""Measures one stream beside each rude client or fault, against an ordinary one of that size.

Usage: python benchmarks/bystander.py [--model ID] [--rounds N] [--only WORD] [SERVER FLAGS]
"""

import argparse
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from host.common.model_source import find_model
from nuisances import NUISANCES, open_scene, watch

TOKENS, SECONDS = 600, 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="Those whose name holds this.")
    args, flags = parser.parse_known_args()
    model = find_model(args.model)
    with (
        TemporaryDirectory() as disk,
        open_scene(model, Path(disk), "--kv-cache-tokens=8192", *flags) as scene,
    ):
        alone = watch(scene, TOKENS, float("inf"))
        print(f"Alone: {TOKENS / alone.seconds:.0f} tokens/s")
        for name, nuisance in NUISANCES.items():
            if args.only not in name:
                continue
            ratios, rates, gaps, same = [], [], [], True
            for _ in range(args.rounds):
                twin, rude = (watch(scene, TOKENS, SECONDS, nuisance, r) for r in (False, True))
                rates.append(len(rude.bits) / rude.seconds)
                ratios.append(rates[-1] * twin.seconds / len(twin.bits))
                gaps.append(rude.longest_gap)
                same &= rude.bits == alone.bits[: len(rude.bits)]
            print(
                f"{name}: {median(rates):.1f} tokens/s, {median(ratios):.2f}x "
                f"({min(ratios):.2f} to {max(ratios):.2f}), longest gap {max(gaps):.2f} s, "
                f"{'same bits' if same else 'OTHER BITS'}",
                flush=True,
            )


if __name__ == "__main__":
    main()
