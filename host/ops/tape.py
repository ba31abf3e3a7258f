"""Records the kernel calls of a step, so that later steps skip the Python between them."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

MOST_ROWS = 32
"""Beyond this batch size, the kernels take so long that the Python does not matter."""

Buffers = defaultdict[int, list[Tensor]]
"""By their width."""


class OnlyAllocating(TorchFunctionMode):
    """Serves new tensors from persistent buffers, and rejects any other use of torch."""

    def __init__(self, buffers: Buffers) -> None:
        super().__init__()
        self._buffers = buffers
        self._free = defaultdict(list, {width: list(found) for width, found in buffers.items()})

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        if func is torch.empty and not kwargs and len(args) == 2:
            return self._lend(*args)
        if func.__name__ == "__get__" and not isinstance(attribute := func(*args), Tensor):
            return attribute
        raise NotImplementedError

    def _lend(self, rows: int, width: int) -> Tensor:
        """A buffer is reused once its tensor is dropped, which keeps it in the CPU's cache."""
        if rows > MOST_ROWS:
            raise NotImplementedError
        if not (free := self._free[width]):
            free.append(torch.empty(MOST_ROWS, width))
            self._buffers[width] += free
        buffer = free.pop()
        weakref.finalize(lent := buffer[:rows], free.append, buffer)
        return lent


class Tape:
    """Replaces a step, and records it at the first call. Tapes may share their buffers."""

    def __init__(self, kernels: ModuleType, buffers: Buffers, step: Callable[[], Tensor]) -> None:
        self._kernels = kernels
        self._buffers = buffers
        self._step = step  # With the buffers, it holds every tensor that the calls point into.

    @cached_property
    def recorded(self) -> tuple[bytes, Tensor] | None:
        """The calls and where their result goes, unless the step does more than a tape can."""
        with suppress(NotImplementedError), OnlyAllocating(self._buffers):
            calls, result = self._kernels.record(self._step)
            return calls, result
        return None

    def __call__(self) -> Tensor:
        if self.recorded is None:
            return self._step()
        calls, result = self.recorded
        self._kernels.replay(calls)
        return result
