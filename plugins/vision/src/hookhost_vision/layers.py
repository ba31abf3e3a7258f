"""What replaces the slow parts of a transformers tower: the same layers on the host's kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from hookspecs.ops import Linear, Ops, PagedBatch

ATTENTION = "hookhost_vision"


class HostLinear(nn.Module):
    def __init__(self, layer: Linear, device: torch.device) -> None:
        super().__init__()
        self._layer = layer
        self.weight = torch.empty(0, device=device)  # Some towers cast their input to its type.

    def forward(self, x: Tensor) -> Tensor:
        return self._layer(x.flatten(0, -2).contiguous()).view(*x.shape[:-1], -1)


class HostGelu(nn.Module):
    def __init__(self, ops: Ops) -> None:
        super().__init__()
        self._ops = ops

    def forward(self, x: Tensor) -> Tensor:
        return self._ops.activate(x.flatten(0, -2).contiguous(), "gelu").view(x.shape)


def colours_last(_module: nn.Module, _inputs: object, patches: Tensor) -> Tensor:
    """A convolution's forward hook. Otherwise every later layer would copy its input."""
    return patches.contiguous(memory_format=torch.channels_last)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **more: Any
) -> tuple[Tensor, None]:
    """Of [images, heads, patches, dim]. The host's kernel has no mask, and one scale."""
    images, heads, patches, dim = query.shape
    usual = images == 1 and key.shape == query.shape and more.get("scaling") == dim**-0.5
    if attention_mask is not None or not usual:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **more)
    qkv = torch.cat([one[0].transpose(0, 1) for one in (query, key, value)], dim=1).flatten(1)
    chunks = torch.tensor([[0, patches, 0, 0]], dtype=torch.int32, device=query.device)
    batch = PagedBatch(qkv[:0], chunks, chunks[0, :0])
    return module.host_ops.encoder_attention(qkv, heads, batch).view(1, patches, heads, dim), None


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)
