"""The tuned CPU back end: a thin layer over the C kernels in `csrc/`."""

import importlib
import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from hookspecs import ConfigError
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
from host.ops import tape
from host.ops.coded import CodedExperts, CodedLinear, Stack
from host.ops.gating import run_with_gating
from host.ops.interface import HostOps, LoadableExperts, LoadableLinear, Sampling, gate_parts
from host.ops.low_rank import FactorTable
from host.ops.memory import Arena

logger = logging.getLogger(__name__)

NO_WINDOW = 2**31 - 1
INT16_VARIANTS = "avx2", "avx512bw", "avx512"
"""The builds that have an instruction for the products of two pairs of int16."""
WIDENED_ROWS = 1024
"""Rows of a weight that are held in float32 at once, to be quantized."""


def variants() -> list[str]:
    """The builds that this processor runs, best first. Raises ImportError if none was built."""
    portable = importlib.import_module("host.ops._portable")
    return [name for name in portable.variants() if find_spec(f"host.ops._{name}")]


def best_variant(plain: bool = True) -> str:
    """For `plain` safetensors, a CPU without VNNI keeps to AVX2, whose KV may be on disk."""
    return next(name for name in variants() if not (plain and name == "avx512bw"))


def _require_at_most(name: str, value: int, most: int) -> None:
    if value > most:
        raise ConfigError(
            f"{name} {value} is above the native kernels' {most}; use --ops reference"
        )


def _state(batch: PagedBatch) -> tuple[Tensor, Tensor, Tensor]:
    return batch.cache, batch.chunks, batch.block_ids


def _ending(kernels: ModuleType, gate: Gate | None) -> int:
    return int(getattr(kernels, f"{gate.upper()}_GATE" if gate else "STORE"))


class PackedLinear:
    """A matrix in panels of outputs; see `csrc/kernels.h`."""

    def __init__(
        self,
        kernels: ModuleType,
        matrix: Tensor,
        inputs: int,
        parts: Sequence[int],
        gate: Gate | None,
    ) -> None:
        self._inputs = inputs
        self._kernels = kernels
        self._matrix = matrix
        self._parts = parts
        self._width = parts[0] if gate else sum(parts)
        self._ending = _ending(kernels, gate)
        self._bias: Tensor | None = None

    def _outputs(self, part: int) -> Tensor:
        """Where each of a part's rows goes. Gated parts take half of every panel each."""
        rows = torch.arange(self._parts[part], dtype=torch.int32)
        if self._ending != self._kernels.STORE:
            half: int = self._kernels.PANEL // 2
            return rows + (rows // half + part) * half
        return rows + sum(self._parts[:part])

    def load(self, part: int, weight: Tensor) -> None:
        dtype = self._matrix.dtype if self._matrix.is_floating_point() else torch.float32
        for rows, outputs in zip(
            weight.split(WIDENED_ROWS), self._outputs(part).split(WIDENED_ROWS), strict=True
        ):
            self._kernels.pack(self._matrix, rows.to(dtype).contiguous(), outputs)

    def load_bias(self, part: int, bias: Tensor) -> None:
        if self._bias is None:
            self._bias = torch.zeros(len(self._matrix) * self._kernels.PANEL)
        self._bias[self._outputs(part)] = bias.float()

    def bias(self, part: int) -> Tensor:
        assert self._bias is not None
        return self._bias[self._outputs(part)]

    def __call__(self, x: Tensor, norm: Norm | None = None, extra: Tensor | None = None) -> Tensor:
        out = torch.empty(x.shape[0], self._width)
        weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
        self._kernels.linear(
            out, x, self._matrix, self._bias, weight, eps, self._ending, 0, self._width, extra
        )
        return out

    def add_to(self, residual: Tensor, x: Tensor, extra: Tensor | None = None) -> None:
        end = self._kernels.ADD, 0, self._width
        self._kernels.linear(residual, x, self._matrix, self._bias, None, 0.0, *end, extra)

    def rows(self, ids: Tensor) -> Tensor:
        if self._ending != self._kernels.STORE:
            ids = torch.cat([self._outputs(0), self._outputs(1)])[ids]
        out = torch.empty(ids.shape[0], self._inputs)
        self._kernels.unpack(self._matrix, out, ids)
        return out


class PackedExperts:
    """The experts' matrices lie end to end, so that one call runs them all."""

    def __init__(
        self,
        kernels: ModuleType,
        gate_up: Tensor,
        down: Tensor,
        width: int,
        inner: int,
        gate: Gate | Gating,
    ) -> None:
        fused, self._gating = gate_parts(gate)
        self.gate_up = [PackedLinear(kernels, m, width, [inner] * 2, fused) for m in gate_up]
        self.down = [PackedLinear(kernels, m, inner, [width], None) for m in down]
        self._kernels = kernels
        self._arguments = gate_up, down, inner, _ending(kernels, fused)

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        if self._gating:
            gate_up, down, inner, _ = self._arguments
            return run_with_gating(self._kernels, x, routes, [gate_up], down, inner, self._gating)
        out = torch.empty_like(x)
        self._kernels.experts(out, x, *routes, *self._arguments)
        return out


class NativeOps(HostOps):
    """Keeps weights in their own type and computes in float32, in one fixed order."""

    captures = quantizes = packs = True
    captures_each_size_to = tape.MOST_ROWS

    def __init__(self, variant: str, threads: int) -> None:
        self.name = f"native ({variant})"
        self.kernels = importlib.import_module(f"host.ops._{variant}")
        self.kernels.set_threads(threads)
        if unit := self.kernels.use_matrix_unit(os.environ.get("HOOKHOST_MATRIX_UNIT") != "0"):
            logger.info("Integer matmuls use %s; HOOKHOST_MATRIX_UNIT=0 turns that off", unit)
        self.int16_pays = variant in INT16_VARIANTS
        self.factor_panel = self.kernels.PANEL
        self._arena = Arena()
        self._buffers: tape.Buffers = defaultdict(list)

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return tape.Tape(self.kernels, self._buffers, step)

    def _matrices(self, count: int, inputs: int, outputs: int, dtype: torch.dtype) -> Tensor:
        panel, group = self.kernels.PANEL, self.kernels.PANEL_GROUP
        panels = math.ceil(outputs / (panel * group)) * group
        length = inputs * panel
        if not dtype.is_floating_point:
            _require_at_most("a matrix's input width", inputs, self.kernels.MAX_INT8_INPUTS)
            length = self.kernels.rounded_panel_bytes(inputs, dtype.itemsize) // dtype.itemsize
        return self._arena.zeros((count, panels, length), dtype)

    def linear(
        self,
        inputs: int,
        parts: Sequence[int],
        dtype: torch.dtype | None,
        *,
        gate: Gate | None = None,
    ) -> LoadableLinear:
        if dtype is None:
            _require_at_most("a matrix's input width", inputs, self.kernels.MAX_INT8_INPUTS)
            stacks = [Stack(self.kernels, self._arena, 1, outputs) for outputs in parts]
            return CodedLinear(self.kernels, stacks, inputs, parts, gate)
        [matrix] = self._matrices(1, inputs, sum(parts), dtype)
        return PackedLinear(self.kernels, matrix, inputs, parts, gate)

    def experts(
        self, count: int, width: int, inner: int, dtype: torch.dtype | None, gate: Gate | Gating
    ) -> LoadableExperts:
        _require_at_most("num_experts", count, self.kernels.MAX_EXPERTS)
        if dtype is None:
            return CodedExperts(self.kernels, self._arena, count, width, inner, gate)
        gate_up = self._matrices(count, width, 2 * inner, dtype)
        down = self._matrices(count, inner, width, dtype)
        return PackedExperts(self.kernels, gate_up, down, width, inner, gate)

    def low_rank(self, x: Tensor, norm: Norm | None, table: FactorTable, slots: Tensor) -> Tensor:
        out, half = torch.empty(x.shape[0], sum(table.parts)), table.dtype == torch.float16
        weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
        self.kernels.low_rank(out, x, weight, eps, slots, table.words, half)
        return out

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> Routes:
        rows = logits.shape[0]
        routes = Routes(torch.empty(rows, top_k, dtype=torch.int32), torch.empty(rows, top_k))
        self.kernels.route(*routes, logits, renormalize)
        return routes

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        out = torch.empty_like(x)
        self.kernels.normalize(out, x, norm.weight, norm.width, norm.eps, False, None)
        return out

    def add_normalized(
        self, residual: Tensor, x: Tensor, norm: Norm, scale: Tensor | None = None
    ) -> None:
        self.kernels.normalize(residual, x, norm.weight, norm.width, norm.eps, True, scale)

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        out = torch.empty_like(x)
        self.kernels.layer_norm(out, x, norm.weight, norm.bias, norm.eps)
        return out

    def activate(
        self, x: Tensor, activation: Activation, scale: float = 1, times: Tensor | None = None
    ) -> Tensor:
        out = torch.empty(x.shape)
        self.kernels.activate(out, x, getattr(self.kernels, activation.upper()), scale, times)
        return out

    def kv_block(self, layers: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> Block:
        _require_at_most("head_dim", head_dim, self.kernels.MAX_HEAD_DIM)
        narrow = torch.int8 if self.int8_kv else torch.int16
        stored = torch.float32 if dtype == torch.float32 else narrow
        head = self.kernels.head_bytes(head_dim, stored.itemsize) // stored.itemsize
        return Block((layers, kv_heads, head), stored).in_rows(layers)

    def attention(
        self, qkv: Tensor, layer: AttentionLayer, batch: PagedBatch, visible: Tensor | None = None
    ) -> Tensor:
        out = torch.empty(qkv.shape[0], layer.heads * layer.head_dim)
        q_norm, k_norm = layer.qk_norms or (None, None)
        self.kernels.attention(
            out,
            qkv,
            *_state(batch),
            layer.index,
            layer.head_dim,
            layer.rope,
            layer.window or NO_WINDOW,
            layer.scale or layer.head_dim**-0.5,
            layer.shared,
            visible,
            *[norm and norm.weight for norm in (q_norm, k_norm, layer.v_norm)],
            q_norm.eps if q_norm else 0.0,
            layer.sinks,
            batch.ahead,
            layer.rope_by_row,
            self.int16_attention,
        )
        return out

    def encoder_attention(
        self, qkv: Tensor, heads: int, batch: PagedBatch, bias: Tensor | None = None
    ) -> Tensor:
        out = torch.empty(qkv.shape[0], qkv.shape[1] // 3)
        scale = (out.shape[1] // heads) ** -0.5
        self.kernels.encoder_attention(out, qkv, batch.chunks, heads, scale, bias)
        return out

    def pick_positions(self, qk: Tensor, layer: IndexerLayer, batch: PagedBatch) -> Tensor:
        longest = max(start + rows for _, rows, start, _ in batch.chunks.tolist())
        visible = torch.empty(qk.shape[0], math.ceil(longest / BLOCK_TOKENS), dtype=torch.int32)
        q_norm, k_norm = layer.qk_norms
        shape = layer.index, layer.rope, layer.group, layer.budget
        self.kernels.pick_positions(
            visible, qk, *_state(batch), *shape, q_norm.weight, k_norm.weight, q_norm.eps
        )
        return visible

    def convolve(self, x: Tensor, layer: Convolution, batch: PagedBatch) -> Tensor:
        out = torch.empty(x.shape)
        state = *_state(batch), batch.saves, layer.offset
        self.kernels.convolve(out, x, *state, layer.weight, layer.dilation, layer.silu)
        return out

    def matrix_floats(self, key_dim: int, value_dim: int) -> int:
        return int(self.kernels.matrix_floats(key_dim, value_dim))

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, layer: DeltaLayer, batch: PagedBatch
    ) -> Tensor:
        out = torch.empty(qkv.shape[0], layer.log_rate.numel() * layer.norm.width)
        state = *_state(batch), batch.saves, layer.offset
        shape = layer.key_heads, layer.key_dim
        weights = layer.log_rate, layer.step_bias, layer.norm.weight, layer.norm.eps
        activation = getattr(self.kernels, layer.activation.upper())
        self.kernels.delta_rule(out, qkv, gates, *state, *shape, *weights, activation)
        return out

    def blend_streams(self, streams: Tensor, gates: Tensor, count: int) -> Tensor:
        out = torch.empty(streams.shape[0], streams.shape[1] // count)
        self.kernels.blend_streams(out, streams, gates)
        return out

    def add_to_streams(self, streams: Tensor, update: Tensor, gates: Tensor) -> None:
        self.kernels.add_to_streams(streams, update, gates)

    def match_streams(self, streams: Tensor, keys: Tensor, count: int) -> Tensor:
        out = torch.empty(streams.shape[0], count)
        self.kernels.match_streams(out, streams, keys)
        return out

    def progress(self) -> int:
        return int(self.kernels.jobs_done())

    def log_softmax(self, logits: Tensor) -> Tensor:
        out = torch.empty_like(logits)
        self.kernels.log_softmax(out, logits)
        return out

    def sample(self, logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
        tokens = torch.empty(len(settings), dtype=torch.int32)
        self.kernels.sample(tokens, logits, torch.from_numpy(np.array(settings, np.float32)))
        return tokens
