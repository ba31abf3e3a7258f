"""Runs the kernels' tests under AddressSanitizer and UBSan."""

import os
import platform
import subprocess
import sys
from pathlib import Path

from common import HEADERS, HERE, build, extensions, import_from, require, run_tests

FOLDER = Path("build/sanitize")
FLAGS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-wrapv", "-O1", "-g1"]
FLAGS += ["-Wl,--wrap=scratch", HERE / "sanitize.c"]


def library(name):
    path = subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
    if not Path(path).is_absolute():
        sys.exit(f"gcc's {name} is missing; Debian has it in build-essential")
    return path


def restart_with_asan():
    # It must be the first library, and it looks for C++'s, which torch needs, as it starts.
    os.environ["LD_PRELOAD"] = f"{library('libasan.so')} {library('libstdc++.so')}"
    os.environ["ASAN_OPTIONS"] = "detect_leaks=0"  # Python frees little as it exits.
    os.environ["UBSAN_OPTIONS"] = "print_stacktrace=1"
    os.execv(sys.executable, sys.orig_argv)


def main():
    require("gcc", "build-essential")
    if "libasan" not in os.environ.get("LD_PRELOAD", ""):
        restart_with_asan()
    del os.environ["LD_PRELOAD"]  # The compiler needs none.

    import torch

    from host.ops import memory, native

    # ASan knows the bounds of what malloc returns, and nothing of a mapping's insides.
    memory.Arena.zeros = lambda _, shape, dtype: torch.zeros(shape, dtype=dtype)
    for extension in extensions(platform.machine()).values():
        build(extension, FOLDER, "gcc", HEADERS, *FLAGS)
    import_from(FOLDER)
    run_tests(native.variants(), "seeded")


if __name__ == "__main__":
    main()
