"""Measure memory against a table's size, and the wait for rows in workloads A and B.

    python plugins/ple_offload/measure_offload.py [FOLDER]

It writes 5 GiB of random checkpoints under FOLDER, which should be on a disk, and removes them.
"""

import asyncio
import json
import os
import runpy
import shutil
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import torch
from safetensors.torch import load_file, save_file

from hookhost_ple_offload.sources import find_tables
from hookhost_ple_offload.storage import DiskTable, RowCache
from hookhost_qwen_hybrids.ngrams import primes_from
from hookspecs.testing import Server
from host.perf.bench.rounds import measure

FAMILIES = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/families.py"))
HEADS, WIDTH, SHARDS, CACHE_MB = 16, 32, 32, 256


def resize_table(folder: Path, size: int) -> None:
    """Give the checkpoint a bfloat16 table of about this many bytes, a file for each shard."""
    base = size // (HEADS * WIDTH * 2)
    config = json.loads((folder / "config.json").read_text()) | {"ngram_vocab_size_base": base}
    (folder / "config.json").write_text(json.dumps(config))
    sizes = torch.tensor(list(islice(primes_from(base), HEADS)))
    rows = -(-int(sizes.sum()) // 128) * 128

    rest = load_file(next(folder.glob("model*.safetensors")))
    rest = {name: one.clone() for name, one in rest.items() if ".ngram_embedding." not in name}
    [prefix] = [name.removesuffix("layer_multipliers") for name in rest if "multipliers" in name]
    rest[f"{prefix}ngram_heads_vocab_sizes"] = sizes
    rest[f"{prefix}ngram_heads_offsets"] = sizes.cumsum(0) - sizes
    for file in folder.glob("*.safetensors"):
        file.unlink()
    save_file(rest, folder / "model-rest.safetensors")
    values = torch.randn(rows // SHARDS, WIDTH).bfloat16()
    for shard in range(SHARDS):
        name = f"{prefix}ngram_embedding.shard_{shard}.weight"
        save_file({name: values}, folder / f"table-{shard}.safetensors")


def make_cold(folder: Path) -> None:
    for path in folder.glob("table-*"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def peak_mib(process: psutil.Process) -> int:
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) >> 10


def run(folder: Path, label: str, storage: str) -> None:
    flags = "--plugins=ple_offload", f"--ple-storage={storage}", f"--ple-cache-mb={CACHE_MB}"
    with Server(folder, "--dtype=bfloat16", *flags) as server:
        shares = []
        for seed, workload in enumerate("AB"):
            make_cold(folder)
            waited, began = server.metric("ple_wait_seconds_sum"), time.perf_counter()
            asyncio.run(measure([server.url], [workload], 1, seed, None, None))
            waited = server.metric("ple_wait_seconds_sum") - waited
            shares.append(f"{waited / (time.perf_counter() - began):.2%}")
        [worker] = psutil.Process(server.process.pid).children()
        [table] = worker.children()
        cells = label, storage, peak_mib(worker), peak_mib(table), *shares
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def fill_cache(folder: Path) -> None:
    """The workloads touch few rows. This asks for several times its cache."""
    [source] = find_tables(folder)
    table, me = DiskTable(source, RowCache(CACHE_MB << 20)), psutil.Process()
    before, out = me.memory_info().rss, np.empty((8192, source.row_bytes), np.uint8)
    for _ in range(300):
        table.gather(np.random.default_rng().integers(source.rows, size=len(out)), out)
    print(f"A full cache of {CACHE_MB} MiB takes {(me.memory_info().rss - before) >> 20} MiB")


def main(parent: str | None = None) -> None:
    folder = Path(tempfile.mkdtemp(dir=parent))
    try:
        FAMILIES["build"]("qwen4_exp", folder)
        print("| Table | Storage | Worker's peak, MiB | Table process's | Wait in A | Wait in B |")
        print("|---" * 6 + "|")
        for label, size in {"64 MiB": 64 << 20, "4 GiB": 4 << 30}.items():
            resize_table(folder, size)
            for storage in "ram", "disk":
                run(folder, label, storage)
        fill_cache(folder)
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
