"""Time NIXL beside memcpy, and the hand-off beside the first token.

python plugins/kv_nixl/measure_transfer.py [MODEL]
"""

import multiprocessing
import os
import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection

import numpy as np
import psutil
import torch
from msgspec import msgpack

from hookhost_kv_nixl.agents import Owner, Reader
from hookhost_kv_nixl.pieces import merge
from hookhost_kv_nixl.wire import Endpoint
from hookspecs import Shard
from hookspecs.testing import Server, free_port

BLOCK_BYTES, BLOCKS = 760_320, 64  # 2,048 tokens of SmolLM2-135M.
SMALL_BYTES = BLOCK_BYTES // 32
TOTAL = BLOCK_BYTES * BLOCKS
WHOLE = {"kv": Shard(0, 1, ())}

Figures = dict[str, list[float]]


def own(pipe: Connection) -> None:
    owner = Owner({"kv": torch.ones(2, TOTAL, dtype=torch.uint8)}, WHOLE)
    pipe.send_bytes(msgpack.encode(owner.endpoint))
    pipe.poll(None)


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def measure_reads(figures: Figures) -> None:
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=own, args=[theirs], daemon=True).start()
    remote = msgpack.decode(ours.recv_bytes(), type=Endpoint)
    target, source = (torch.ones(1, TOTAL, dtype=torch.uint8) for _ in range(2))
    readers = {threads: Reader({"kv": target}, WHOLE, threads) for threads in (0, 4)}

    def pieces(size: int, stride: int) -> np.ndarray:
        here, there = target.data_ptr(), remote.regions["kv"].address
        return np.array([(here + i * size, there + i * stride, size) for i in range(TOTAL // size)])

    reads = {
        "64 neighbours, merged": (4, merge(pieces(BLOCK_BYTES, BLOCK_BYTES))),
        "64 blocks, unmerged": (4, pieces(BLOCK_BYTES, BLOCK_BYTES)),
        "2,048 scattered, 0 threads": (0, pieces(SMALL_BYTES, 2 * SMALL_BYTES)),
        "2,048 scattered, 4 threads": (4, pieces(SMALL_BYTES, 2 * SMALL_BYTES)),
    }
    for turn in range(12):
        copy = seconds(partial(target.numpy().__setitem__, ..., source.numpy()))
        figures["memcpy, GB/s"].append(TOTAL / copy / 1e9)
        for name, (threads, parts) in reads.items():
            read = seconds(partial(readers[threads].read, "owner", remote, parts))
            if turn:  # The first makes the connections.
                figures[f"{name}, share of memcpy"].append(copy / read)


def measure_servers(model: str, figures: Figures) -> None:
    channel = f"127.0.0.1:{free_port()}"
    flags = "--plugins", "kv_nixl", "--nixl-peers", channel
    with (
        Server(model, *flags, "--nixl-side-channel", channel) as prefill,
        Server(model, *flags) as decode,
    ):
        for _ in range(3):
            prompt = random.choices(range(1000, 20_000), k=2048)
            began = time.perf_counter()
            reply = prefill.complete(
                prompt, max_tokens=1, kv_transfer_params={"do_remote_decode": True}
            )
            handed = time.perf_counter()
            reply = decode.complete(
                prompt, max_tokens=1, kv_transfer_params=reply["kv_transfer_params"]
            )
            ended = time.perf_counter()
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 2047
            figures["first token, s"].append(ended - began)
            figures["hand-off, s"].append(ended - handed)
            figures["hand-off, % of the first token"].append(
                100 * (ended - handed) / (ended - began)
            )
        for name, server in {"prefill": prefill, "decode": decode}.items():
            parent = psutil.Process(server.process.pid)
            family = [parent, *parent.children()]
            before = sum(sum(process.cpu_times()[:2]) for process in family)
            time.sleep(10)
            used = sum(sum(process.cpu_times()[:2]) for process in family) - before
            figures[f"idle {name}, % of a core"].append(10 * used)


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    figures: Figures = defaultdict(list)
    measure_reads(figures)
    measure_servers(model, figures)
    for name, values in figures.items():
        print(f"{name}: {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
