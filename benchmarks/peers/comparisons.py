"""The comparisons. As a program, it runs some in a network namespace that it has been given."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx

from hookspecs.testing import free_port, wait_until
from peers.engines import VLLM, Engine, Setting, hookhost, llama, openvino, run


class Comparison(NamedTuple):
    """Its engines are all in memory at once."""

    engines: dict[str, Engine]
    workloads: str = "LA,LB,LC"
    cache_tokens: int = 4096


FAST = {"hookhost": hookhost("--precision", "fast")}
Q4_K_M = {"hookhost": hookhost(kind="q4_k_m"), "llama.cpp Q4_K_M": llama("q4_k_m")}
COMPARISONS = {
    "llama": Comparison(FAST | {"llama.cpp f16": llama("f16"), "llama.cpp bf16": llama("bf16")}),
    "vllm": Comparison(FAST | {"vLLM": VLLM}),
    "4-bit": Comparison(Q4_K_M | {"OpenVINO int4": openvino("int4")}),
    "long": Comparison(Q4_K_M, "LH", 8192),
}


@contextmanager
def serving(name: str, engine: Engine, setting: Setting) -> Iterator[str]:
    """Gives the server's URL once it answers."""
    port, log = free_port(), setting.folder / f"{name}.log"
    command, url = [*engine.command(setting), "--port", port], f"http://127.0.0.1:{port}"

    def ready() -> bool:
        if server.poll() is not None:
            sys.exit(f"error: {name} exited with status {server.returncode}; see {log}")
        with suppress(httpx.TransportError):
            return client.get(f"{url}/health").is_success
        return False

    with (
        log.open("w") as file,
        httpx.Client(trust_env=False) as client,
        subprocess.Popen([*map(str, command)], stdout=file, stderr=file) as server,
    ):
        try:
            wait_until(ready)
            yield url
        finally:
            server.terminate()


def main(folder: str, model: str, rounds: str, *names: str) -> None:
    run("ip", "link", "set", "lo", "up")
    for name in names:
        engines, workloads, cache_tokens = COMPARISONS[name]
        setting = Setting(Path(folder), Path(model), cache_tokens)
        with ExitStack() as stack:
            targets = [
                f"{label}={stack.enter_context(serving(label, engine, setting))}"
                for label, engine in engines.items()
            ]
            print(f"\n{name}", flush=True)
            options = "--workloads", workloads, "--rounds", rounds
            bench = sys.executable, "-m", "host", "bench", *targets, *options
            subprocess.run([*bench, "--json", f"{folder}/{name}.json"], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
