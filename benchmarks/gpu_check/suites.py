"""The checks, by name, in suites that each share a process. As a program, it runs those named."""

import gc
import os
import sys
import time
import traceback
from functools import partial

import transformers

from gpu_check import encoders, kernels, matmuls, models, recurrent, servers, speed
from host.ops import select_device, select_ops
from host.ops.device import CPU

KERNELS_A_SUITE = 5


def device():
    return select_device("cpu" if os.environ.get("TRITON_INTERPRET") else "cuda", "triton", 0, 1)


def of(module, device):
    return module.CHECKS | ({} if device == CPU else module.GPU_CHECKS)


def on_kernels(check, device, invariant):
    return check(select_ops("triton", 1, device, invariant=invariant))


def plan(device):
    """The slowest come first. Most of their time goes to compiling."""
    real = device != CPU
    alone = {f"server {name}": partial(one, device) for name, one in servers.CHECKS.items() if real}
    whole = {f"model {name}": partial(one, device) for name, one in of(models, device).items()}
    suites = [{name: check} for name, check in [*alone.items(), *reversed(whole.items())]]
    small = [
        (f"kernel {name}", partial(on_kernels, check, device, False))
        for module in (kernels, matmuls, recurrent, encoders)
        for name, check in of(module, device).items()
    ]
    small += [
        (f"kernel {name}, batch-invariant", partial(on_kernels, check, device, True))
        for module in (kernels, matmuls, recurrent)
        for name, check in of(module, device).items()
        if name.startswith(
            ("linear", "delta rule in torch.float32", "attention, grouped", "logprobs")
        )
    ]
    suites += [
        dict(small[at : at + KERNELS_A_SUITE]) for at in range(0, len(small), KERNELS_A_SUITE)
    ]
    timed = speed.CHECKS if real else speed.TINY_CHECKS
    return suites + [{f"speed {name}": partial(one, device)} for name, one in timed.items()]


def main(names):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    checks = {name: check for suite in plan(device()) for name, check in suite.items()}
    for name in names:
        gc.collect()  # Freeing an earlier engine's graphs within a capture would break it.
        began = time.monotonic()
        try:
            found = checks[name]()
        except Exception:
            print(f"FAILED  {name}\n{traceback.format_exc()}")
        else:
            print(f"ok      {name} ({time.monotonic() - began:.1f} s): {found}")


if __name__ == "__main__":
    main(sys.argv[1:])
