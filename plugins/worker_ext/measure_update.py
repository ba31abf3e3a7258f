"""Time a whole update beside a restart, and read the memory that it takes.

python plugins/worker_ext/measure_update.py [MODEL] [ROUNDS]
"""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from hookhost_worker_ext.sender import WeightSender
from hookspecs.testing import Server

FLAGS = "--plugins", "worker_ext", "--admin"


def peak_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def measure(server: Server, update: Callable[[], object]) -> tuple[float, int]:
    """Seconds until the new weights have answered, and the growth of the processes' peaks."""
    parent = psutil.Process(server.process.pid)
    pids = [process.pid for process in (parent, *parent.children())]
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
    before, began = sum(map(peak_bytes, pids)), time.perf_counter()
    update()
    server.complete("a", max_tokens=1)
    return time.perf_counter() - began, sum(map(peak_bytes, pids)) - before


def from_folder(server: Server, folder: Path) -> None:
    body = {"model_path": str(folder)}
    server.http.post("/update_weights_from_disk", json=body).raise_for_status()


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", rounds: str = "3") -> None:
    folder = Path(snapshot_download(model, allow_patterns=["*.json", "model.safetensors"]))
    weights = {name: w.clone() for name, w in load_file(folder / "model.safetensors").items()}
    size = sum(weight.nbytes for weight in weights.values())
    figures = defaultdict(list)
    for _ in range(int(rounds)):
        with Server(folder, *FLAGS):
            began = time.perf_counter()
        with Server(folder, *FLAGS) as server:
            server.complete("a", max_tokens=1)
            figures["restart, s"].append(restart := time.perf_counter() - began)
            with WeightSender(server.url) as sender:
                for way, update in {
                    "broadcast": partial(sender.push, weights),
                    "folder": partial(from_folder, server, folder),
                }.items():
                    seconds, growth = measure(server, update)
                    figures[f"{way}, s"].append(seconds)
                    figures[f"{way}, share of a restart"].append(seconds / restart)
                    figures[f"{way}, extra copies in memory"].append(growth / size)
    for name, values in figures.items():
        print(f"{name}: {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
