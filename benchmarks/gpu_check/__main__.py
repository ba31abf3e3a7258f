import argparse
import gc
import os
import sys
import time
import traceback
from functools import partial
from tempfile import TemporaryDirectory

from gpu_check import checkout


def main():
    parser = argparse.ArgumentParser("gpu_check", description="Checks the GPU back end.")
    parser.add_argument("only", nargs="*", help="run the checks whose names hold one of these")
    parser.add_argument("--tiny", action="store_true", help="use Triton's interpreter, on the CPU")
    arguments = parser.parse_args()
    if arguments.tiny:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported.

    from gpu_check import kernels, models, speed
    from hookspecs import ConfigError
    from host.ops import select_device, select_ops

    try:
        device = select_device("cpu" if arguments.tiny else "cuda", "triton", 0, 1)
        ops = select_ops("triton", 1, device)
    except ConfigError as error:
        sys.exit(f"error: {error}; ARGS=--tiny needs no GPU")
    of_kernels = kernels.CHECKS | ({} if arguments.tiny else kernels.GPU_CHECKS)
    checks = {f"kernel {name}": partial(check, ops) for name, check in of_kernels.items()}
    checks |= {f"model {name}": partial(check, device) for name, check in models.CHECKS.items()}
    checks["speed"] = partial(speed.measure, device, speed.TINY if arguments.tiny else speed.FULL)
    names = [name for name in checks if any(word in name for word in arguments.only or [""])]
    if not names:
        sys.exit(f"error: no check's name holds {' or '.join(arguments.only)}")

    print(ops.name)
    failed = [name for name in names if not passes(name, checks[name])]
    print(f"{len(names) - len(failed)} of {len(names)} checks passed")
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


def passes(name, check):
    """One failure must not hide the others, since a run on a GPU may be hard to come by."""
    gc.collect()  # Freeing an earlier engine's graphs within a capture would break that capture.
    began = time.monotonic()
    try:
        found = check()
    except Exception:
        print(f"FAILED  {name}\n{traceback.format_exc()}")
        return False
    print(f"ok      {name} ({time.monotonic() - began:.1f} s): {found}")
    return True


with TemporaryDirectory() as folder:
    checkout.register(folder)
    main()
