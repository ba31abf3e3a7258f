"""Qwen3.5: gated delta nets, with gated attention in every few layers."""

import math
from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

from hookhost_qwen_hybrids.hybrid import DeltaNet, GatedAttention, HybridConfig, Layout
from hookspecs import Count
from hookspecs.models import Builder, FeedForward, Network, Share
from hookspecs.ops import PagedBatch


class Qwen35Config(HybridConfig, frozen=True, kw_only=True):
    intermediate_size: Count
    partial_rotary_factor: Share = 0.25

    takes_media: ClassVar[bool] = True

    @property
    def most_ranks(self) -> int:
        """KV heads are few, so there may be more ranks, if no rank's queries straddle two."""
        most = math.gcd(self.num_attention_heads, self.linear_num_key_heads, *self.mlp_sizes)
        kv_heads = self.num_key_value_heads
        straddles = any(kv_heads % n and n % kv_heads for n in range(1, most + 1) if most % n == 0)
        return math.gcd(most, kv_heads) if straddles else most

    @property
    def mlp_sizes(self) -> Sequence[int]:
        return [self.intermediate_size]

    def delta_net(self, build: Builder, layout: Layout, name: str) -> DeltaNet:
        return DeltaNet(self, build, layout, name, "silu")

    def mlp(self, build: Builder, name: str, layer: int) -> FeedForward:
        return build.mlp(name, self.hidden_size, self.intermediate_size)

    def build(self, builder: Builder) -> Network:
        return Decoder(self, builder)


class Layer:
    def __init__(self, config: Qwen35Config, build: Builder, layout: Layout, index: int) -> None:
        name, hidden, eps = f"model.layers.{index}", config.hidden_size, config.rms_norm_eps
        self.mixer_norm = build.norm(f"{name}.input_layernorm", hidden, eps, plus=1)
        self.mixer = (
            GatedAttention(config, build, layout, f"{name}.self_attn")
            if config.attends[index]
            else config.delta_net(build, layout, f"{name}.linear_attn")
        )
        self.mlp_norm = build.norm(f"{name}.post_attention_layernorm", hidden, eps, plus=1)
        self.mlp = config.mlp(build, f"{name}.mlp", index)

    def add_to(self, hidden: Tensor, state: Sequence[PagedBatch]) -> None:
        self.mixer.output.add_to(hidden, self.mixer.mix(hidden, self.mixer_norm, state))
        self.mlp.add_to(hidden, self.mlp_norm)


class Decoder:
    def __init__(self, config: Qwen35Config, build: Builder) -> None:
        layout = Layout(config, build, split=True)
        self.ops = build.ops
        self.embedding, self.head = build.embedding_and_head(config, config.hidden_size)
        self.layers = [Layer(config, build, layout, i) for i in range(config.num_hidden_layers)]
        self.norm = build.norm("model.norm", config.hidden_size, config.rms_norm_eps, plus=1)
        self.state_groups = layout.state_groups()

    def forward(
        self, token_ids: Tensor, state: Sequence[PagedBatch], every_row: bool = True
    ) -> Tensor:
        hidden = state[0].with_media(self.embedding.rows(token_ids))
        for layer in self.layers:
            layer.add_to(hidden, state)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden, self.norm)

    def final_hidden(self, hidden: Tensor) -> Tensor:
        return self.ops.normalize(hidden, self.norm)
