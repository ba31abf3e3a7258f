"""Measures the share that prefill really gets, beside four streams.

Other flags, such as --max-decode-gap-ms 100, go to the server.
"""

import argparse
import random
import time

from hookspecs.testing import Server, wait_until

PROMPT_TOKENS = 1024
STREAMS = {"prompt": "Once", "n": 4, "max_tokens": 8000, "ignore_eos": True, "stream": True}


def billed(server: Server) -> list[float]:
    name = "scheduler_compute_seconds_total"
    return [server.metric(name, **{"class": kind}) for kind in ("prefill", "decode")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.2, 0.4, 0.8])
    given, flags = parser.parse_known_args()
    with Server(given.model, "--plugins", "scheduler_compute_share", "--admin", *flags) as server:
        for share in given.shares:
            server.http.post("/prefill_fairness", json={"prefill_compute_share": share})
            with server.http.stream("POST", "/v1/completions", json=STREAMS):
                wait_until(lambda: server.metric("num_requests_running") == STREAMS["n"])
                before, began = billed(server), time.perf_counter()
                server.complete(random.choices(range(1000, 20_000), k=PROMPT_TOKENS), max_tokens=1)
                elapsed = time.perf_counter() - began
                prefill, decode = (b - a for a, b in zip(before, billed(server), strict=True))
            print(
                f"asked {share}, measured {prefill / (prefill + decode):.3f}; "
                f"{prefill + decode:.1f} s billed in the prompt's {elapsed:.1f} s"
            )
            status = server.http.get("/prefill_fairness").json()
            if status["prefill_compute_share_overridden"]:
                reachable = status["reachable_prefill_compute_share"]
                print(f"  the ITL target overrides it, and leaves prefill {reachable:.3f}")


if __name__ == "__main__":
    main()
