"""Runs the kernels' tests on the aarch64 builds.

pytest and torch stay native. Each call goes to `arm_server.py` in an aarch64 Python under qemu,
with copies of its tensors in shared memory.
"""

import copy
import mmap
import os
import pickle
import subprocess
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from common import HERE, build, extensions, require, run, run_tests

from host.ops import native

FOLDER = Path("build/arm").resolve()
ROOT = FOLDER / "root"
COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
SHARED_BYTES, ALIGNMENT = 1 << 30, 64


def unpack_python():
    """Fetches the arm64 packages with an apt state of its own, so that the system is untouched."""
    require("apt-get", "apt")
    state, partly = FOLDER / "apt", FOLDER / "unpacking"
    for name in "lists", "archives":
        (state / name / "partial").mkdir(parents=True, exist_ok=True)
    settings = [f"Dir::State={state}", f"Dir::Cache={state}", "Dir::State::status=/dev/null"]
    settings += ["APT::Architecture=arm64", "APT::Architectures=arm64", "Debug::NoLocking=1"]
    apt = ["apt-get", "-qq", *(f"-o{setting}" for setting in settings)]
    run(*apt, "update")
    packages = "python3", "libpython3-dev", "libgomp1"
    run(*apt, "install", "--download-only", "--no-install-recommends", *packages)
    for package in state.glob("archives/*.deb"):
        run("dpkg", "--extract", package, partly)
    partly.rename(ROOT)


def bytes_of(tensor):
    """The memory from its first element to its last, with any gaps."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    count = 1 + sum((size - 1) * step for size, step in steps) if tensor.numel() else 0
    return tensor.as_strided([count], [1]).view(torch.uint8)


class Server:
    def __init__(self):
        file = os.memfd_create("tensors")
        os.ftruncate(file, SHARED_BYTES)
        self._shared = torch.frombuffer(mmap.mmap(file, 0), dtype=torch.uint8)
        python = [QEMU, "-cpu", "max", "-L", ROOT, ROOT / "usr/bin/python3", "-I"]
        command = [*python, HERE / "arm_server.py", FOLDER, str(file)]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, pass_fds=[file])

    def _ask(self, *request):
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            answer = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            pytest.exit(f"{request[:2]} ended the emulated process: {self._process.wait()}", 1)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _call(self, module, function, *arguments):
        copies, end = [], 0

        def share(value):
            nonlocal end
            if isinstance(value, tuple):
                return tuple(map(share, value))
            if not isinstance(value, torch.Tensor):
                return value
            ours, offset = bytes_of(value), end
            copies.append((ours, self._shared[end : end + len(ours)].copy_(ours)))
            end += len(ours) + -len(ours) % ALIGNMENT
            layout = {"shape": tuple(value.shape), "strides": value.stride()}
            return SimpleNamespace(
                offset=offset, kind=str(value.dtype).removeprefix("torch."), **layout
            )

        answer = self._ask(module, function, share(arguments))
        # An input may overlap an output, and its stale copy must not come back.
        for ours, theirs in [pair for pair in copies if not torch.equal(*pair)]:
            ours.copy_(theirs)
        return answer

    def with_factors_shared(self, low_rank):
        """A table of factors holds addresses, which must become those of copies over there."""

        def call(ops, x, norm, table, slots):
            entries, end, base = table.entries.clone(), SHARED_BYTES // 2, self._ask(None, None, [])
            for (slot, part), (values, _) in table.factors.items():
                self._shared[end : end + values.nbytes].copy_(bytes_of(values))
                entries[slot, part, 0] = base + end
                end += values.nbytes
            theirs = copy.copy(table)
            theirs.words = entries.view(torch.int32)
            return low_rank(ops, x, norm, theirs, slots)

        return call

    def load(self, module):
        constants, functions = self._ask(module, None, [])
        calls = {name: partial(self._call, module, name) for name in functions}
        return SimpleNamespace(__spec__=ModuleSpec(module, None), **constants, **calls)


def main():
    require(COMPILER, "gcc-aarch64-linux-gnu")
    require(QEMU, "qemu-user")
    if not ROOT.exists():
        unpack_python()
    [headers] = ROOT.glob("usr/include/python3*")
    known = extensions("aarch64")
    for extension in known.values():
        build(extension, FOLDER, COMPILER, f"-I{headers}", f"-idirafter{headers.parent}")
    server = Server()
    native.NativeOps.low_rank = server.with_factors_shared(native.NativeOps.low_rank)
    for variant, extension in known.items():
        sys.modules[extension.name] = server.load(f"_{variant}")
    if set(native.variants()) != set(known):
        sys.exit(f"Of {list(known)}, the emulated processor is offered only {native.variants()}")
    if sys.modules["host.ops._dotprod"].use_matrix_unit(True) != "i8mm":
        sys.exit("The kernels do not find the emulated processor's i8mm")
    run_tests(native.variants(), "emulated")


if __name__ == "__main__":
    main()
