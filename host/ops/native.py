"""The tuned CPU back end: a thin layer over the C kernels in `csrc/`."""

import importlib
import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from hookspecs import ConfigError
from host.ops.interface import AttentionLayer, Block, Linear, Norm, PagedBatch, Sampling
from host.ops.memory import Arena

NO_WINDOW = 2**31 - 1


def variants() -> list[str]:
    """The builds that this processor runs, best first. Raises ImportError if none was built."""
    portable = importlib.import_module("host.ops._portable")
    return ["avx2", "portable"] if portable.has_avx2() else ["portable"]


class PackedLinear:
    """A matrix in panels of outputs; see `csrc/kernels.h`."""

    def __init__(
        self, ops: "NativeOps", inputs: int, parts: Sequence[int], dtype: torch.dtype, gated: bool
    ) -> None:
        self._kernels = kernels = ops.kernels
        self._parts = parts
        self._width = parts[0] if gated else sum(parts)
        self._ending = kernels.GATE if gated else kernels.STORE
        panels = math.ceil(sum(parts) / (kernels.PANEL * kernels.PANEL_GROUP)) * kernels.PANEL_GROUP
        self._matrix = ops.arena.zeros((panels, inputs, kernels.PANEL), dtype)
        self._bias: Tensor | None = None

    def _outputs(self, part: int) -> Tensor:
        """Where each of a part's rows goes. Gated parts take half of every panel each."""
        rows = torch.arange(self._parts[part], dtype=torch.int32)
        if self._ending == self._kernels.GATE:
            half: int = self._kernels.PANEL // 2
            return rows + (rows // half + part) * half
        return rows + sum(self._parts[:part])

    def load(self, part: int, weight: Tensor) -> None:
        rows = weight.to(self._matrix.dtype).contiguous()
        self._kernels.pack(self._matrix, rows, self._outputs(part))

    def load_bias(self, part: int, bias: Tensor) -> None:
        if self._bias is None:
            self._bias = torch.zeros(len(self._matrix) * self._kernels.PANEL)
        self._bias[self._outputs(part)] = bias.float()

    def __call__(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        out = torch.empty(x.shape[0], self._width)
        weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
        self._kernels.linear(out, x, self._matrix, self._bias, weight, eps, self._ending)
        return out

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        self._kernels.linear(residual, x, self._matrix, self._bias, None, 0.0, self._kernels.ADD)

    def rows(self, ids: Tensor) -> Tensor:
        out = torch.empty(ids.shape[0], self._matrix.shape[1])
        self._kernels.unpack(self._matrix, out, ids)
        return out


class NativeOps:
    """Keeps weights in their own type and computes in float32, in one fixed order."""

    def __init__(self, variant: str, threads: int) -> None:
        self.name = f"native ({variant})"
        self.kernels: ModuleType = importlib.import_module(f"host.ops._{variant}")
        self.kernels.set_threads(threads)
        self.arena = Arena()

    def linear(
        self, inputs: int, parts: Sequence[int], dtype: torch.dtype, *, gated: bool = False
    ) -> Linear:
        return PackedLinear(self, inputs, parts, dtype, gated)

    def kv_block(self, layers: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> Block:
        if head_dim > self.kernels.MAX_HEAD_DIM:
            raise ConfigError(
                f"head_dim {head_dim} is above the native kernels' {self.kernels.MAX_HEAD_DIM}; "
                "use --ops reference"
            )
        stored = torch.float32 if dtype == torch.float32 else torch.int16
        head = self.kernels.head_bytes(head_dim, dtype == torch.float32) // stored.itemsize
        return Block((layers, kv_heads, head), stored)

    def attention(self, qkv: Tensor, layer: AttentionLayer, batch: PagedBatch) -> Tensor:
        out = torch.empty(qkv.shape[0], layer.heads * layer.rope.shape[1])
        norms = layer.qk_norms
        self.kernels.attention(
            out,
            qkv,
            batch.cache,
            layer.index,
            batch.chunks,
            batch.block_ids,
            layer.rope,
            layer.window or NO_WINDOW,
            *((norms[0].weight, norms[1].weight, norms[0].eps) if norms else (None, None, 0.0)),
        )
        return out

    def log_softmax(self, logits: Tensor) -> Tensor:
        out = torch.empty_like(logits)
        self.kernels.log_softmax(out, logits)
        return out

    def sample(self, logits: Tensor, settings: Sequence[Sampling]) -> list[int]:
        tokens = torch.empty(len(settings), dtype=torch.int32)
        self.kernels.sample(tokens, logits, torch.from_numpy(np.array(settings, np.float32)))
        return tokens.tolist()
