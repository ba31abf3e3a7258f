"""Qwen3-MoE: Qwen3 with a mixture of experts in place of most MLPs."""

import math

from hookspecs import Count
from hookspecs.models import Builder, FeedForward
from host.models.qwen3 import Qwen3Config


class Qwen3MoeConfig(Qwen3Config, frozen=True, kw_only=True):
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = None
    moe_intermediate_size: Count = 768
    num_experts: Count = 128
    num_local_experts: Count | None = None  # The newer name of num_experts.
    num_experts_per_tok: Count = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts_per_tok > self.experts:
            raise ValueError("num_experts_per_tok is above num_experts")

    @property
    def experts(self) -> int:
        return self.num_local_experts or self.num_experts

    @property
    def most_ranks(self) -> int:
        return math.gcd(super().most_ranks, self.moe_intermediate_size)

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def mlp(self, build: Builder, name: str, layer: int) -> FeedForward:
        if layer in (self.mlp_only_layers or []) or (layer + 1) % self.decoder_sparse_step:
            return super().mlp(build, name, layer)
        return build.mixture(
            name,
            self.hidden_size,
            self.moe_intermediate_size,
            count=self.experts,
            top_k=self.num_experts_per_tok,
            renormalize=self.norm_topk_prob,
        )
