"""Records the kernel calls of a step, so that later steps skip the Python between them."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

MOST_ROWS = 32
"""Beyond this batch size, the kernels take so long that the Python does not matter."""

Call = tuple[Callable[..., object], tuple[object, ...]]


class NotOnlyKernels(Exception):
    """The step uses torch for more than to allocate, and a tape would leave that out."""


class Recording(TorchFunctionMode):
    """Hands out the same few buffers again and again, which keeps them in the cache."""

    def __init__(self, buffers: defaultdict[int, list[Tensor]]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._buffers = buffers
        self._free = defaultdict(list, {width: list(found) for width, found in buffers.items()})
        self._lasting: dict[int, Tensor] = {}  # By the id of a tensor that the step holds.

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        if func is torch.empty and not kwargs and len(args) == 2:
            return self._allocate(*args)
        if func.__name__ == "__get__" and not isinstance(attribute := func(*args), Tensor):
            return attribute
        raise NotOnlyKernels

    def note(self, kernel: Callable[..., object], *args: object) -> None:
        self.calls.append((kernel, tuple(self._lasting.get(id(arg), arg) for arg in args)))

    def _allocate(self, rows: int, width: int) -> Tensor:
        if not self._free[width]:
            self._buffers[width].append(torch.empty(MOST_ROWS, width))
            self._free[width].append(self._buffers[width][-1])
        buffer = self._free[width].pop()
        lent = buffer[:rows]
        self._lasting[id(lent)] = buffer[:rows]  # The tape must not keep `lent` alive.
        weakref.finalize(lent, self._release, id(lent), width, buffer)
        return lent

    def _release(self, lent: int, width: int, buffer: Tensor) -> None:
        del self._lasting[lent]
        self._free[width].append(buffer)


class Recorder:
    """Stands between a back end's layers and its kernels. Its tapes share their buffers."""

    def __init__(self, kernels: SimpleNamespace) -> None:
        self._kernels = kernels
        self._buffers: defaultdict[int, list[Tensor]] = defaultdict(list)

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Nothing is computed meanwhile. A step that cannot be recorded comes back as it is."""
        recording, names = Recording(self._buffers), vars(self._kernels)
        kernels = {name: value for name, value in names.items() if callable(value)}
        names |= {name: partial(recording.note, kernel) for name, kernel in kernels.items()}
        try:
            with recording:
                return partial(_replay, recording.calls, step())
        except NotOnlyKernels:
            return step
        finally:
            names |= kernels


def _replay(calls: Sequence[Call], result: Tensor) -> Tensor:
    for kernel, args in calls:
        kernel(*args)
    return result
