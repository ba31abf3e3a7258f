"""Qwen3.5-MoE and Qwen3-Next: Qwen3.5 with routed experts and a shared one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hookhost_qwen_hybrids.hybrid import DeltaNet, Layout
from hookhost_qwen_hybrids.qwen3_5 import Qwen35Config
from hookspecs import Count
from hookspecs.models import Builder, FeedForward


class Qwen35MoeConfig(Qwen35Config, frozen=True, kw_only=True):
    intermediate_size: Count = 5632  # Only Qwen3-Next may have dense layers.
    num_experts: Count = 256
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok is above num_experts")

    @property
    def renormalizes(self) -> bool:
        return True

    @property
    def mlp_sizes(self) -> Sequence[int]:
        dense = [self.intermediate_size] * any(map(self.is_dense, range(self.num_hidden_layers)))
        return [self.moe_intermediate_size, self.shared_expert_intermediate_size, *dense]

    def is_dense(self, layer: int) -> bool:
        return False

    def mlp(self, build: Builder, name: str, layer: int) -> FeedForward:
        if self.is_dense(layer):
            return super().mlp(build, name, layer)
        return build.mixture(
            name,
            self.hidden_size,
            self.moe_intermediate_size,
            count=self.num_experts,
            top_k=self.num_experts_per_tok,
            renormalize=self.renormalizes,
            shared_inner=self.shared_expert_intermediate_size,
        )


class Qwen3NextConfig(Qwen35MoeConfig, frozen=True, kw_only=True):
    num_experts: Count = 512
    num_experts_per_tok: Count = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    @property
    def renormalizes(self) -> bool:
        return self.norm_topk_prob

    def is_dense(self, layer: int) -> bool:
        return layer in (self.mlp_only_layers or []) or (layer + 1) % self.decoder_sparse_step > 0

    def delta_net(self, build: Builder, layout: Layout, name: str) -> DeltaNet:
        """Its checkpoint fuses the input projections, and orders their rows by key head."""
        net, heads = super().delta_net(build, layout, name), self.linear_num_key_heads
        group = self.linear_num_value_heads // heads
        key, value = self.linear_key_head_dim, group * self.linear_value_head_dim

        def by_part(rows: Tensor, sizes: list[int]) -> list[Tensor]:
            return [part.flatten(0, 1) for part in rows.unflatten(0, (heads, -1)).split(sizes, 1)]

        def qkv_and_z(rows: Tensor) -> list[Tensor]:
            *qkv, z = by_part(rows, [key, key, value, value])
            return [torch.cat(qkv), z]

        weight, hidden = f"{name}.in_proj_{{}}.weight".format, self.hidden_size
        shape = 2 * heads * (key + value), hidden
        build.unpack(weight("qkvz"), shape, [weight("qkv"), weight("z")], qkv_and_z)
        shape, into = (2 * heads * group, hidden), [weight("b"), weight("a")]
        build.unpack(weight("ba"), shape, into, lambda rows: by_part(rows, [group, group]))
        return net
