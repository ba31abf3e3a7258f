"""The GPU back end: Triton kernels and cuBLAS. On the CPU, Triton's interpreter runs it.

What has no kernel here is the reference's torch code, on the device.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hookspecs.ops import BLOCK_TOKENS, Activation, AttentionLayer, Block, Gate, Norm, PagedBatch
from host.ops.device import CPU
from host.ops.gpu import attention, linear, rope, rows, sampling
from host.ops.interface import LoadableLinear, Sampling
from host.ops.reference import ReferenceOps

PROGRAMS_PER_PROCESSOR = 2


class TritonOps(ReferenceOps):
    overlaps = True

    def __init__(self, device: torch.device, invariant: bool = False, eager: bool = False) -> None:
        self.device = device
        self.captures = not eager
        self._rounds = True
        if device == CPU:
            self.name, processors = "triton (interpreted)", 2
        else:
            gpu = torch.cuda.get_device_properties(device)
            self.name, processors = f"triton ({gpu.name})", gpu.multi_processor_count
        self.programs = PROGRAMS_PER_PROCESSOR * processors

    @cached_property
    def _recording(self) -> tuple[Any, torch.cuda.Stream]:
        """Graphs never run at once, so they share their memory, and for that their stream."""
        return torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.device)

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        if self.device == CPU:
            return step
        pool, stream = self._recording
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(stream):
            step()  # Compiling a kernel and setting cuBLAS up are not allowed in a capture.
        torch.cuda.synchronize(self.device)
        graph = torch.cuda.CUDAGraph()
        # A plugin's threads may use the device meanwhile.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            result = step()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    @contextmanager
    def unrounded(self) -> Iterator[None]:
        self._rounds = False
        try:
            yield
        finally:
            self._rounds = True

    def linear(
        self, inputs: int, parts: Sequence[int], dtype: torch.dtype, *, gate: Gate | None = None
    ) -> LoadableLinear:
        return linear.DeviceLinear(self.device, inputs, parts, dtype, gate, lambda: self._rounds)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return rows.normalize(torch.empty(x.shape, device=x.device), x, norm)

    def add_normalized(
        self, residual: Tensor, x: Tensor, norm: Norm, scale: Tensor | None = None
    ) -> None:
        rows.normalize(residual, x, norm, add=True, scale=scale)

    def activate(
        self, x: Tensor, activation: Activation, scale: float = 1, times: Tensor | None = None
    ) -> Tensor:
        return rows.activate(x, activation, scale, times, torch.float32)

    def kv_block(self, layers: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> Block:
        return Block((layers, 2 * kv_heads, BLOCK_TOKENS, head_dim), dtype).in_rows(layers * 2)

    def attention(
        self, qkv: Tensor, layer: AttentionLayer, batch: PagedBatch, visible: Tensor | None = None
    ) -> Tensor:
        kv = batch.cache[:, layer.index]
        queries = rope.rotate_and_store(qkv, layer, batch, kv)
        return attention.attend(queries, layer, batch, kv, visible, self.programs)

    def sample(self, logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
        return sampling.sample(logits, settings)
