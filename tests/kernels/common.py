"""Builds the kernels as setup.py describes them, but under build/, and runs their tests."""

import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import pytest

HERE = Path(__file__).resolve().parent
HEADERS = f"-I{sysconfig.get_path('include')}"


def require(tool, package):
    if not shutil.which(tool):
        sys.exit(f"{tool} is missing; Debian has it in {package}")


def run(*command):
    if subprocess.run(command).returncode:
        sys.exit(f"{command[0]} failed")


def extensions(machine):
    """What setup.py would build on that machine, by the variant's name."""
    with mock.patch("platform.machine", lambda: machine), mock.patch("setuptools.setup") as setup:
        runpy.run_path("setup.py")
    built = setup.call_args.kwargs["ext_modules"]
    return {each.name.removeprefix("host.ops._"): each for each in built}


def build(extension, folder, compiler, *flags):
    target = folder / f"{extension.name.removeprefix('host.ops.')}.abi3.so"
    inputs = ["setup.py", *extension.sources, *extension.depends, *HERE.glob("*.*")]
    if target.exists() and all(Path(i).stat().st_mtime < target.stat().st_mtime for i in inputs):
        return
    print("Building", target, flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    # Python's own options, such as -fwrapv, shape the machine code that is installed.
    options = [*sysconfig.get_config_var("OPT").split(), "-g0", "-shared", "-fPIC"]
    options += [f"-D{name}={value}" for name, value in extension.define_macros]
    options += [*extension.extra_compile_args, *flags]
    run(compiler, *options, *extension.sources, *extension.extra_link_args, "-o", target)


def import_from(folder):
    """Makes the builds there stand in for the installed ones."""
    import host.ops

    host.ops.__path__.insert(0, str(folder.resolve()))


def run_tests(variants, profile, *options):
    from host.ops import native

    detect = native.variants
    native.variants = lambda: detect() and variants  # A test needs it to raise without a build.
    print("Variants:", *variants)
    tests = map(str, sorted(HERE.parent.glob("ops/test*_ops.py")))
    # If pytest captured file descriptors, a dying process's last words would be lost.
    options += "--capture=sys", f"--hypothesis-profile={profile}"
    options += "-W", "ignore::pytest.PytestAssertRewriteWarning"  # The host is imported already.
    sys.exit(pytest.main([*tests, *options, *sys.argv[1:]]))
