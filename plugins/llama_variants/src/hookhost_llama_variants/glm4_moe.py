"""GLM-4.5: Llama with partial RoPE, and experts that are picked by their sigmoids plus a bias."""

import math
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor

from hookspecs import Count
from hookspecs.llama import LlamaConfig
from hookspecs.models import Builder, FeedForward, Positive, Share, layer_number
from hookspecs.ops import Norm, Routes

Size = Annotated[int, Meta(ge=0)]


class Glm4MoeConfig(LlamaConfig, frozen=True, kw_only=True):
    max_position_embeddings: Count = 131_072
    num_key_value_heads: Count | None = 8
    rms_norm_eps: float = 1e-5
    partial_rotary_factor: Share = 0.5
    use_qk_norm: bool = False
    first_k_dense_replace: Size = 1
    moe_intermediate_size: Count = 1408
    n_routed_experts: Count = 128
    n_shared_experts: Count = 1
    num_experts_per_tok: Count = 8
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        each, left = divmod(self.n_routed_experts, self.n_group)
        if left or each < 2 or self.topk_group > self.n_group:
            raise ValueError("n_group does not fit n_routed_experts and topk_group")
        if self.num_experts_per_tok > self.topk_group * each:
            raise ValueError("num_experts_per_tok is above the experts in topk_group groups")

    @property
    def rotary_dim(self) -> int:
        return int(self.head_size * (self.rope.partial_rotary_factor or self.partial_rotary_factor))

    @property
    def qk_norm(self) -> bool:
        return self.use_qk_norm

    @property
    def output_bias(self) -> bool:
        return False

    @property
    def most_ranks(self) -> int:
        return math.gcd(super().most_ranks, self.moe_intermediate_size)

    def weight_name(self, stored: str) -> str | None:
        is_draft_head = layer_number(stored) >= self.num_hidden_layers
        return None if is_draft_head else super().weight_name(stored)

    def mlp(self, build: Builder, name: str, layer: int) -> FeedForward:
        dense = layer < self.first_k_dense_replace
        return super().mlp(build, name, layer) if dense else Mixture(self, build, name)


class Mixture:
    def __init__(self, config: Glm4MoeConfig, build: Builder, name: str) -> None:
        hidden, inner = config.hidden_size, config.moe_intermediate_size
        count = config.n_routed_experts
        self.ops, self.config = build.ops, config
        self.router = build.linear(hidden, {f"{name}.gate": count}, exact=True)
        self.bias = build.tensor(f"{name}.gate.e_score_correction_bias", count)
        self.experts = build.experts(f"{name}.experts", count, hidden, inner)
        self.shared = build.mlp(f"{name}.shared_experts", hidden, config.n_shared_experts * inner)

    def __call__(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        x = self.ops.normalize(x, norm) if norm else x
        return self.experts(x, self._route(x)).add_(self.shared(x))

    def add_to(self, hidden: Tensor, norm: Norm) -> None:
        hidden += self(hidden, norm)

    def _route(self, x: Tensor) -> Routes:
        """The bias helps to pick the experts, but is no part of their weights."""
        config, scores = self.config, self.ops.activate(self.router(x), "sigmoid")
        ids = self._top(self._in_best_groups(scores + self.bias), config.num_experts_per_tok)
        weights = scores.gather(1, ids)
        if config.norm_topk_prob:
            weights /= sum(weights.split(1, 1), 1e-20)
        return Routes(ids.int(), weights.mul_(config.routed_scaling_factor))

    def _in_best_groups(self, scores: Tensor) -> Tensor:
        """With -inf outside the groups whose two best scores add up highest."""
        groups, kept = self.config.n_group, self.config.topk_group
        if kept == groups:
            return scores
        grouped = scores.view(len(scores) * groups, -1)
        first, second = grouped.gather(1, self._top(grouped, 2)).unbind(1)
        sums = (first + second).view(-1, groups)
        mask = torch.full_like(sums, -math.inf).scatter_(1, self._top(sums, kept), 0)
        return (grouped + mask.view(-1, 1)).view_as(scores)

    def _top(self, scores: Tensor, count: int) -> Tensor:
        return self.ops.route(scores, count, True).ids.long()
