"""Large zeroed tensors on huge pages. They take up memory only where they are written."""

import ctypes
import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

from host.ops.device import CPU

ARENA_BYTES = 1 << 30
ALIGNMENT = 64
MAP_NORESERVE = 0x4000
"""Without it, Linux refuses to fork once the untouched pages exceed the machine's memory."""
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KEPT_BYTES, LARGEST_KEPT_BYTES = 256 << 20, 32 << 20


def keep_freed_memory() -> None:
    """Or malloc returns a layer's activations to the kernel, and the next layer faults them in."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
    mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT_BYTES)


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device = CPU) -> Tensor:
    if device != CPU:  # Its memory is taken at once.
        return torch.zeros(shape, dtype=dtype, device=device)
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    with suppress(AttributeError, OSError):  # Not every kernel has huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


class Arena:
    """Lays tensors end to end, so that those smaller than a huge page share one."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            self._free = lazy_zeros((max(size, ARENA_BYTES),), torch.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % ALIGNMENT :]
        return taken.view(dtype).view(shape)
