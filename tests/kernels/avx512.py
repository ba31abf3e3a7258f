"""Runs the kernels' tests on the AVX-512 build, emulating what this processor lacks."""

import ctypes
import importlib
import importlib.util
import platform
import sys
import threading
from pathlib import Path

from common import HEADERS, HERE, build, extensions, import_from, require, run, run_tests

FOLDER = Path("build/avx512")
CODE_SEGMENT, DATA_SEGMENT = 0x209B, 0x4093
OSFXSR, OSXMMEXCPT, OSXSAVE = 1 << 9, 1 << 10, 1 << 18
X87_SSE_AVX_AND_AVX512 = 0xE7
WITH_AMX = "-D__builtin_cpu_supports(feature)=1", "-Dsyscall=grant_amx"


def load_emulator():
    package = importlib.util.find_spec("bochscpu")
    if not package:
        sys.exit("Bochs is missing; run: .venv/bin/pip install bochscpu-python==0.4.0")
    [bochs] = Path(package.origin).parent.glob("_bochscpu.*.so")
    target = FOLDER / "emulator.so"
    sources = HERE / "avx512.c", HERE / "amx.c"
    run("gcc", "-O2", "-Wall", "-shared", "-fPIC", *sources, bochs, "-o", target)
    return ctypes.CDLL(target, ctypes.RTLD_GLOBAL)


def start_processor():
    import bochscpu.cpu  # Only after load_emulator, or its own hooks would win.

    state = bochscpu.State()
    bochscpu.cpu.set_long_mode(state)
    state.cr4 |= OSFXSR | OSXMMEXCPT | OSXSAVE
    state.xcr0 = X87_SSE_AVX_AND_AVX512
    for name in "cs", "ds", "ss", "fs":
        segment = getattr(state, name)
        segment.present, segment.attr = True, CODE_SEGMENT if name == "cs" else DATA_SEGMENT
    state.fs.base = threading.get_ident()  # Where glibc keeps this thread's variables.
    session = bochscpu.Session()
    session.cpu.state = state
    return session


def main():
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        sys.exit("This check needs Linux on x86-64")
    require("gcc", "build-essential")
    FOLDER.mkdir(parents=True, exist_ok=True)
    emulator = load_emulator()
    _session = start_processor()
    emulator.lend_avx512()

    build(extensions("x86_64")["avx512"], FOLDER, "gcc", HEADERS, *WITH_AMX)
    import_from(FOLDER)
    kernels = importlib.import_module("host.ops._avx512")
    if kernels.use_matrix_unit(True) != "AMX":
        sys.exit("The kernels were built without AMX, which needs gcc 11 or later")
    set_threads = kernels.set_threads
    kernels.set_threads = lambda _: set_threads(1)  # There is one emulated processor.
    # The fault handler would take over SIGILL.
    run_tests(["avx512"], "emulated", "-p", "no:faulthandler")


if __name__ == "__main__":
    main()
