"""The operations in plain torch: what the kernels are tested against, and the fallback.

torch's sums depend on the shape of the batch, so results here can differ in their last bits.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from host.ops.interface import (
    BLOCK_TOKENS,
    AttentionLayer,
    Block,
    Linear,
    Norm,
    PagedBatch,
    Sampling,
)


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _pick(logits: Tensor, how: Sampling) -> int:
    if how.temperature == 0 or not logits.max().isfinite():
        return int(logits.argmax())
    weights = ((logits - logits.max()) / how.temperature).double().exp()
    weights[weights < how.min_p] = 0
    if 0 < how.top_k < len(logits):
        weights[logits < logits.topk(how.top_k).values[-1]] = 0
    if how.top_p < 1:
        order = logits.argsort(descending=True)
        mass = weights[order].cumsum(0)
        weights[logits < logits[order[torch.searchsorted(mass, how.top_p * mass[-1])]]] = 0
    mass = weights.cumsum(0)
    return int(torch.searchsorted(mass, how.draw * mass[-1], right=True))


class ReferenceLinear:
    """Holds weights as float32, in which torch multiplies fastest, after rounding to `dtype`."""

    def __init__(self, inputs: int, parts: Sequence[int], dtype: torch.dtype, gated: bool) -> None:
        self._weight = torch.empty(sum(parts), inputs)
        self._bias = torch.zeros(sum(parts))
        self._parts = list(parts)
        self._dtype = dtype
        self._gated = gated

    def load(self, part: int, weight: Tensor) -> None:
        self._weight.split(self._parts)[part].copy_(weight.to(self._dtype))

    def load_bias(self, part: int, bias: Tensor) -> None:
        self._bias.split(self._parts)[part].copy_(bias)

    def __call__(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        out = functional.linear(_normalize(x, norm) if norm else x, self._weight, self._bias)
        if self._gated:
            gate, up = out.chunk(2, dim=-1)
            return functional.silu(gate) * up
        return out

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        residual += self(x)

    def rows(self, ids: Tensor) -> Tensor:
        return self._weight[ids]


class ReferenceOps:
    name = "reference"

    def linear(
        self, inputs: int, parts: Sequence[int], dtype: torch.dtype, *, gated: bool = False
    ) -> Linear:
        return ReferenceLinear(inputs, parts, dtype, gated)

    def kv_block(self, layers: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> Block:
        return Block((layers, BLOCK_TOKENS, 2 * kv_heads, head_dim), torch.float32)

    def attention(self, qkv: Tensor, layer: AttentionLayer, batch: PagedBatch) -> Tensor:
        cache = batch.cache[:, layer.index]
        kv_heads, head_dim = cache.shape[2] // 2, cache.shape[3]
        outputs = []
        for first_row, rows, start, first_block in batch.chunks.tolist():
            heads = qkv[first_row : first_row + rows].view(rows, -1, head_dim)
            q, k, v = heads.split([layer.heads, kv_heads, kv_heads], dim=1)
            if layer.qk_norms:
                q, k = _normalize(q, layer.qk_norms[0]), _normalize(k, layer.qk_norms[1])
            angles = layer.rope[start : start + rows]
            q, k = _rotate(q, angles), _rotate(k, angles)

            positions = torch.arange(start + rows)
            blocks = batch.block_ids[first_block + positions // BLOCK_TOKENS]
            offsets = positions % BLOCK_TOKENS
            cache[blocks[start:], offsets[start:]] = torch.cat([k, v], dim=1)
            keys, values = cache[blocks, offsets].transpose(0, 1).chunk(2)

            distance = positions[start:, None] - positions
            visible = (distance >= 0) & (distance < (layer.window or len(positions)))
            mixed = functional.scaled_dot_product_attention(
                q.transpose(0, 1), keys, values, visible, enable_gqa=True
            )
            outputs.append(mixed.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(dim=-1)

    def sample(self, logits: Tensor, settings: Sequence[Sampling]) -> list[int]:
        return [_pick(row, how) for row, how in zip(logits, settings, strict=True)]
