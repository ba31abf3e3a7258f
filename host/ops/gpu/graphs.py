"""Captures steps as CUDA graphs."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from host.ops.interface import Uncapturable

WAITED = "called a synchronizing CUDA operation"


class Graphs:
    """They never run at once, so they share their memory, and for that their stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream):
            _rehearse(step)
        torch.cuda.synchronize(self._device)
        graph = torch.cuda.CUDAGraph()
        # A plugin's threads may use the device meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            result = step()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


def _rehearse(step: Callable[[], Tensor]) -> None:
    """A capture may not compile a kernel, set cuBLAS or NCCL up, or wait for the device."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    for one in caught:
        if WAITED in str(one.message):
            raise Uncapturable(f"the model waits for the GPU, at {one.filename}:{one.lineno}")
