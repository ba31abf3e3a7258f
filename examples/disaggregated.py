"""Start a prefill server, a decode server, and vllm-router in front of them. Ctrl-C stops all.

    python examples/disaggregated.py [MODEL] [PORT]

Clients use PORT, which is 8000 by default. The two ports after it must be free too. On a machine
with GPUs, the servers take one each, or share the only one.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import httpx
import torch

from hookspecs.testing import Server, wait_until

SHARED_GPU_MEMORY = 0.4


def visible_gpus() -> list[str]:
    """As `CUDA_VISIBLE_DEVICES` names them."""
    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


@contextmanager
def disaggregated(
    model: str, port: int, gpus: Sequence[str] = ()
) -> Iterator[tuple[subprocess.Popen[bytes], Server, Server]]:
    """Gives the router's process, and the prefill and the decode server."""
    channel = f"127.0.0.1:{port + 1}"

    def start(role: str, gpu: Sequence[str]) -> Server:
        # Left alone, each server would take the first GPU, and all of its free memory.
        share = [f"--gpu-memory-utilization={SHARED_GPU_MEMORY}"] if len(gpus) == 1 else []
        env = {"CUDA_VISIBLE_DEVICES": ",".join(gpu)}
        return Server(model, "--plugins", "kv_nixl", role, channel, *share, env=env)

    with ExitStack() as stack:
        prefill = stack.enter_context(start("--nixl-side-channel", gpus[:1]))
        decode = stack.enter_context(start("--nixl-peers", gpus[1:2] or gpus))

        command = [sys.executable, "-m", "vllm_router.launch_router", "--vllm-pd-disaggregation"]
        command += ["--prefill", prefill.url, "--decode", decode.url]
        command += ["--host", "127.0.0.1", "--port", str(port), "--log-level", "warning"]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(port + 2)]
        router = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        stack.callback(router.kill)

        def ready() -> bool:
            if router.poll() is not None:
                sys.exit("error: vllm-router has exited")
            with suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
            return False

        wait_until(ready)
        yield router, prefill, decode


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", port: str = "8000") -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    servers = disaggregated(model, int(port), visible_gpus())
    with suppress(KeyboardInterrupt), servers as (router, prefill, decode):
        print(f"Prefill at {prefill.url}, decode at {decode.url}")
        print(f"Serving {model} at http://127.0.0.1:{port}", flush=True)
        router.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
