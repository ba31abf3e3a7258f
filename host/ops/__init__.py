"""One small interface for models, and the back ends that implement it."""

import logging

import torch

from hookspecs import ConfigError
from host.ops import native
from host.ops.interface import Ops
from host.ops.reference import ReferenceOps

logger = logging.getLogger(__name__)


def select_ops(choice: str, threads: int) -> Ops:
    """The back end that `--ops` asks for."""
    torch.set_num_threads(threads)
    if choice != "reference":
        try:
            return native.NativeOps(native.variants()[0], threads)
        except ImportError as error:
            problem = (
                f"the native kernels are missing ({error}); "
                "install hookhost again where there is a C compiler with OpenMP"
            )
            if choice == "native":
                raise ConfigError(f"--ops native: {problem}") from error
            logger.warning("Serving on the slow reference back end: %s", problem)
    return ReferenceOps()
