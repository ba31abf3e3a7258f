"""Builds the CPU kernels once for each instruction set. The rest is in pyproject.toml."""

import copy
import os
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("host/ops/csrc")
# Left to fuse multiplies and adds as it likes, the compiler would round one tile shape
# differently from another, and a result would depend on its batch.
FLAGS = [
    "-O3",
    "-std=gnu11",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fopenmp",
    "-fvisibility=hidden",
    "-g0",  # Python's own -g would add a third to the build's time.
    "-Wall",
]
VARIANTS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    VARIANTS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    VARIANTS["avx512bw"] = VARIANTS["avx2"] + [f"-mavx512{s}" for s in ("f", "bw", "dq", "vl")]
    VARIANTS["avx512"] = [*VARIANTS["avx512bw"], "-mavx512vnni"]
elif platform.machine() == "aarch64":
    VARIANTS["dotprod"] = ["-march=armv8.2-a+dotprod"]


class BuildInParallel(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()

    def build_extension(self, ext: Extension) -> None:
        """The builds share their sources, so each needs its own folder for the object files."""
        own = copy.copy(self)
        own.build_temp = str(Path(self.build_temp, ext.name))
        build_ext.build_extension(own, ext)


setup(
    cmdclass={"build_ext": BuildInParallel},
    ext_modules=[
        Extension(
            f"host.ops._{name}",
            sources=sorted(map(str, SOURCES.glob("*.c"))),
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            define_macros=[("MODULE", f"_{name}"), ("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-fopenmp", "-lm"],
            py_limited_api=True,
            optional=True,  # Without a compiler, the reference back end serves.
        )
        for name, flags in VARIANTS.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
