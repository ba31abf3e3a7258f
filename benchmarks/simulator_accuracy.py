"""Fits costs to a real server, then compares workload D as simulated and as served.

Usage: python benchmarks/simulator_accuracy.py [MODEL]

It exits with status 1 if a prediction is off by more than 25%. The cores must be otherwise idle.
"""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from hookspecs.testing import Server

SHARE = "--plugins scheduler_compute_share --prefill-compute-share 0.7 --max-decode-gap-ms 100"
FIGURES = ("worst gap", "later first token")
BOUND = 0.25


def host(*arguments: object) -> bytes:
    return subprocess.check_output([sys.executable, "-m", "host", *map(str, arguments)])


def workload_d(*arguments: object) -> dict:
    report = json.loads(host(*arguments, "--workloads", "D", "--json", "-"))
    return {row["figure"]: row["values"][0] for row in report["results"]}


def main() -> None:
    [model] = sys.argv[1:] or ["HuggingFaceTB/SmolLM2-135M-Instruct"]
    errors = []
    with TemporaryDirectory() as folder:
        costs = Path(folder, "costs.json")
        for name, flags in ("default", []), ("compute share", SHARE.split()):
            with Server(model, *flags) as server:
                if not flags:
                    host("simulate", "--fit", server.url, "--costs", costs)
                    print(costs.read_text(), end="")
                served = workload_d("bench", server.url, "--rounds", 1)
            simulated = workload_d("simulate", "--costs", costs, *flags)
            for figure in FIGURES:
                real, predicted = served[figure]["median"], simulated[figure]
                errors.append(error := predicted / real - 1)
                found = f"served {real:.3g} s, simulated {predicted:.3g} s, {error:+.0%}"
                print(f"{name}, {figure}: {found}", flush=True)
    sys.exit(max(map(abs, errors)) > BOUND)


if __name__ == "__main__":
    main()
