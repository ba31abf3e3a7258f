"""The GPU back end: Triton kernels and cuBLAS. On the CPU, Triton's interpreter runs it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from hookspecs.ops import (
    BLOCK_TOKENS,
    Activation,
    AttentionLayer,
    Block,
    Convolution,
    DeltaLayer,
    Gate,
    Gating,
    IndexerLayer,
    LayerNorm,
    Norm,
    PagedBatch,
    Routes,
)
from host.ops.device import CPU
from host.ops.gpu import (
    attention,
    convolution,
    delta,
    encoder_attention,
    experts,
    indexer,
    rope,
    rows,
    sampling,
)
from host.ops.gpu import streams as several
from host.ops.gpu.graphs import Graphs
from host.ops.gpu.linear import DeviceLinear, Policy
from host.ops.gpu.low_rank import multiply_factors
from host.ops.gpu.matrices import Matrices
from host.ops.interface import HostOps, LoadableExperts, LoadableLinear, Sampling
from host.ops.low_rank import FactorTable

PROGRAMS_PER_PROCESSOR = 2


class TritonOps(HostOps):
    overlaps = packs = True

    def __init__(self, device: torch.device, invariant: bool = False, eager: bool = False) -> None:
        self.device = device
        self.captures = self.graphs = not eager and device != CPU
        if device == CPU:
            where, processors = "interpreted", 2
        else:
            gpu = torch.cuda.get_device_properties(device)
            where, processors = gpu.name, gpu.multi_processor_count
            self._graphs = Graphs(device)
        self.name = f"triton ({where}{', batch-invariant' * invariant})"
        self.policy = Policy(PROGRAMS_PER_PROCESSOR * processors, invariant)

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return self._graphs.capture(step)

    @contextmanager
    def unrounded(self) -> Iterator[None]:
        self.policy.rounds = False
        try:
            yield
        finally:
            self.policy.rounds = True

    def _matrices(
        self, count: int, inputs: int, parts: Sequence[int], dtype: torch.dtype | None
    ) -> Matrices:
        return Matrices(self.device, count, inputs, parts, dtype or self.dtype, dtype is None)

    def linear(
        self,
        inputs: int,
        parts: Sequence[int],
        dtype: torch.dtype | None,
        *,
        gate: Gate | None = None,
    ) -> LoadableLinear:
        return DeviceLinear(self.policy, self._matrices(1, inputs, parts, dtype), gate)

    def experts(
        self, count: int, width: int, inner: int, dtype: torch.dtype | None, gate: Gate | Gating
    ) -> LoadableExperts:
        gate_up = self._matrices(count, width, [inner] * 2, dtype)
        down = self._matrices(count, inner, [width], dtype)
        return experts.DeviceExperts(self.policy, gate_up, down, gate)

    def low_rank(self, x: Tensor, norm: Norm | None, table: FactorTable, slots: Tensor) -> Tensor:
        return multiply_factors(self.normalize(x, norm) if norm else x, table, slots)

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> Routes:
        return experts.route(logits, top_k, renormalize)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return rows.normalize(torch.empty(x.shape, device=x.device), x, norm)

    def add_normalized(
        self, residual: Tensor, x: Tensor, norm: Norm, scale: Tensor | None = None
    ) -> None:
        rows.normalize(residual, x, norm, add=True, scale=scale)

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        return rows.layer_norm(x, norm)

    def activate(
        self, x: Tensor, activation: Activation, scale: float = 1, times: Tensor | None = None
    ) -> Tensor:
        return rows.activate(x, activation, scale, times)

    def kv_block(self, layers: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> Block:
        return Block((layers, 2 * kv_heads, BLOCK_TOKENS, head_dim), dtype).in_rows(layers * 2)

    def attention(
        self, qkv: Tensor, layer: AttentionLayer, batch: PagedBatch, visible: Tensor | None = None
    ) -> Tensor:
        kv, policy = batch.cache[:, layer.index], self.policy
        queries = rope.rotate_and_store(qkv, layer, batch, kv)
        return attention.attend(
            queries, layer, batch, kv, visible, policy.programs, policy.invariant
        )

    def encoder_attention(
        self, qkv: Tensor, heads: int, batch: PagedBatch, bias: Tensor | None = None
    ) -> Tensor:
        return encoder_attention.attend(qkv, heads, batch.chunks, bias, self.dtype)

    def pick_positions(self, qk: Tensor, layer: IndexerLayer, batch: PagedBatch) -> Tensor:
        return indexer.pick_positions(qk, layer, batch, self.policy.programs)

    def convolve(self, x: Tensor, layer: Convolution, batch: PagedBatch) -> Tensor:
        return convolution.convolve(x, layer, batch)

    def matrix_floats(self, key_dim: int, value_dim: int) -> int:
        return key_dim * value_dim

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, layer: DeltaLayer, batch: PagedBatch
    ) -> Tensor:
        how = self.policy.invariant, self.dtype == torch.float32
        out = self.normalize(delta.recall(qkv, gates, layer, batch, *how), layer.norm)
        return self.activate(gates[:, : out.shape[1]], layer.activation, times=out)

    def blend_streams(self, streams: Tensor, gates: Tensor, count: int) -> Tensor:
        return several.blend(streams, gates, count)

    def add_to_streams(self, streams: Tensor, update: Tensor, gates: Tensor) -> None:
        several.add(streams, update, gates)

    def match_streams(self, streams: Tensor, keys: Tensor, count: int) -> Tensor:
        return several.match(streams, keys, count)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return sampling.log_softmax(logits)

    def top(self, logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return (sampling.top_in_order if self.policy.invariant else super().top)(logprobs, count)

    def least_kept(self, logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
        return sampling.sample(logits, settings)[1]

    def sample(self, logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
        return sampling.sample(logits, settings)[0]
