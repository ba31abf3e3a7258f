"""Granite: Llama, with a multiplier on the embeddings, the scores, the residuals and the logits."""

import math
from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from hookspecs import Count
from hookspecs.models import Builder, ModelConfig, Network, Positive, RopeParameters, StateGroup
from hookspecs.ops import AttentionLayer, PagedBatch


class Config(ModelConfig, frozen=True, kw_only=True):
    """List every field of config.json that changes results: the others are ignored."""

    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: Literal["silu"] = "silu"  # Any other value is refused.
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: Positive = 10_000.0
    rope_parameters: RopeParameters | None = None
    rope_scaling: RopeParameters | None = None  # The older name of rope_parameters.
    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def most_ranks(self) -> int:
        return math.gcd(self.kv_heads, self.intermediate_size)

    def build(self, builder: Builder) -> Network:
        return Decoder(self, builder)


class Layer:
    def __init__(self, config: Config, build: Builder, index: int, rope: Tensor) -> None:
        name, hidden, eps = f"model.layers.{index}", config.hidden_size, config.rms_norm_eps
        heads, dim, bias = config.num_attention_heads, config.head_size, config.attention_bias
        widths = {"q": heads * dim, "k": config.kv_heads * dim, "v": config.kv_heads * dim}
        projections = {f"{name}.self_attn.{part}_proj": width for part, width in widths.items()}

        self.ops, self.multiplier = build.ops, config.residual_multiplier
        self.attention_norm = build.norm(f"{name}.input_layernorm", hidden, eps)
        # Each rank has its share of the heads.
        self.qkv = build.linear(hidden, projections, bias=bias, split="outputs")
        self.attention = AttentionLayer(
            index, heads // build.world_size, dim, rope, scale=config.attention_multiplier
        )
        self.output = build.linear(
            heads * dim, {f"{name}.self_attn.o_proj": hidden}, bias=bias, split="inputs"
        )
        self.mlp_norm = build.norm(f"{name}.post_attention_layernorm", hidden, eps)
        self.mlp = build.mlp(f"{name}.mlp", hidden, config.intermediate_size, bias=config.mlp_bias)

    def update(self, hidden: Tensor, batch: PagedBatch) -> None:
        # Adding and multiplying element by element is exact. Anything else must go through `ops`.
        attended = self.ops.attention(self.qkv(hidden, self.attention_norm), self.attention, batch)
        hidden += self.output(attended) * self.multiplier
        hidden += self.mlp(hidden, self.mlp_norm) * self.multiplier


class Decoder:
    def __init__(self, config: Config, build: Builder) -> None:
        depth, kv_heads = config.num_hidden_layers, config.kv_heads // build.world_size
        scaling = config.rope_scaling or config.rope_parameters or RopeParameters()
        rope = build.rope(scaling, config.rope_theta, config.head_size)
        block = build.ops.kv_block(depth, kv_heads, config.head_size, build.dtype)

        self.config, self.ops = config, build.ops
        self.state_groups = [StateGroup("attention", "attention", block)]
        self.embedding, self.head = build.embedding_and_head(config, config.hidden_size)
        self.layers = [Layer(config, build, index, rope) for index in range(depth)]
        self.norm = build.norm("model.norm", config.hidden_size, config.rms_norm_eps)

    def forward(
        self, token_ids: Tensor, state: Sequence[PagedBatch], every_row: bool = True
    ) -> Tensor:
        hidden = self.embedding.rows(token_ids) * self.config.embedding_multiplier
        for layer in self.layers:
            layer.update(hidden, state[0])
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden, self.norm) * (1 / self.config.logits_scaling)

    def final_hidden(self, hidden: Tensor) -> Tensor:
        return self.ops.normalize(hidden, self.norm)
