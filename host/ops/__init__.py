"""One small interface for models, and the back ends that implement it."""

import logging
import os
from importlib.util import find_spec

import torch

from hookspecs import ConfigError
from host.ops import native
from host.ops.device import CPU
from host.ops.interface import HostOps
from host.ops.reference import ReferenceOps

logger = logging.getLogger(__name__)

OLDEST_GPU = (8, 0)
NO_TRITON = 'Triton is not installed; run pip install "triton>=3.6"'


def _interpreting() -> bool:
    """As Triton reads it. Asking Triton itself would slow every start."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _why_no_gpu(index: int) -> str | None:
    if not torch.cuda.is_available():
        built = "sees no GPU" if torch.version.cuda else "was built without CUDA"
        return f"torch {torch.__version__} {built}"
    if index >= (count := torch.cuda.device_count()):
        return f"each rank needs a GPU, and this machine has {count}"
    if torch.cuda.get_device_capability(index) < OLDEST_GPU:
        return "the GPU's compute capability is below {}.{}".format(*OLDEST_GPU)
    if not find_spec("triton"):
        return NO_TRITON
    return "TRITON_INTERPRET is set, which runs kernels on the CPU" if _interpreting() else None


def select_device(choice: str, ops: str, local_rank: int, local_ranks: int) -> torch.device:
    """The device that `--device` and `--ops` ask for. A machine's ranks all choose alike."""
    if choice == "cuda" and ops not in ("auto", "triton"):
        raise ConfigError(f"--ops {ops} runs only on the CPU; leave it out, or use --device cpu")
    if choice == "cpu" or ops not in ("auto", "triton"):
        return CPU
    if problem := _why_no_gpu(local_ranks - 1):
        if choice == "cuda":
            raise ConfigError(f"--device cuda: {problem}")
        if torch.cuda.is_available():
            logger.warning("Serving on the CPU: %s", problem)
        return CPU
    torch.cuda.set_device(device := torch.device("cuda", local_rank))
    return device


def select_ops(
    choice: str,
    threads: int,
    device: torch.device = CPU,
    plain: bool = True,
    invariant: bool = False,
    eager: bool = False,
) -> HostOps:
    """The back end that `--ops` asks for. A checkpoint is `plain` if no plugin reads it.

    `invariant` and `eager` are `--batch-invariant` and `--enforce-eager`.
    """
    torch.set_num_threads(threads)
    if choice == "triton" or device != CPU:
        return _triton(device, invariant, eager)
    if choice != "reference":
        try:
            return native.NativeOps(native.best_variant(plain), threads)
        except ImportError as error:
            problem = (
                f"the native kernels are missing ({error}); "
                "install hookhost again where there is a C compiler with OpenMP"
            )
            if choice == "native":
                raise ConfigError(f"--ops native: {problem}") from error
            logger.warning("Serving on the slow reference back end: %s", problem)
    return ReferenceOps()


def _triton(device: torch.device, invariant: bool, eager: bool) -> HostOps:
    if not find_spec("triton"):
        raise ConfigError(f"--ops triton: {NO_TRITON}")
    if device == CPU and not _interpreting():
        raise ConfigError("--ops triton needs a GPU, or TRITON_INTERPRET=1 for a slow CPU run")
    from host.ops.gpu import TritonOps

    return TritonOps(device, invariant, eager)
