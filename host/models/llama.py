"""Llama, and the dense decoder that Mistral and Qwen extend."""

import math
from collections.abc import Sequence
from typing import ClassVar, Literal

from torch import Tensor

from hookspecs import Count
from hookspecs.models import (
    Builder,
    FeedForward,
    ModelConfig,
    Network,
    Positive,
    RopeParameters,
    StateGroup,
)
from hookspecs.ops import AttentionLayer, PagedBatch


class LlamaConfig(ModelConfig, frozen=True, kw_only=True):
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: Positive = 10_000.0
    rope_parameters: RopeParameters | None = None
    rope_scaling: RopeParameters | None = None  # The older name of rope_parameters.

    qk_norm: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if self.head_size % 2:
            raise ValueError("head_dim is odd, but RoPE rotates pairs")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def qkv_bias(self) -> bool:
        return self.attention_bias

    @property
    def most_ranks(self) -> int:
        return math.gcd(self.kv_heads, self.intermediate_size)

    @property
    def capturable(self) -> bool:
        return True

    def window(self, layer: int) -> int | None:
        return None

    def mlp(self, build: Builder, name: str, layer: int) -> FeedForward:
        return build.mlp(name, self.hidden_size, self.intermediate_size, bias=self.mlp_bias)

    def build(self, builder: Builder) -> Network:
        return Decoder(self, builder)


class WindowedConfig(LlamaConfig, frozen=True, kw_only=True):
    """Of the families that may list which layers have a sliding window."""

    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layer_types and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError("layer_types has fewer than num_hidden_layers entries")


class Layer:
    def __init__(self, config: LlamaConfig, build: Builder, index: int, rope: Tensor) -> None:
        hidden, eps = config.hidden_size, config.rms_norm_eps
        heads, dim = config.num_attention_heads, config.head_size
        name = f"model.layers.{index}"
        attention = f"{name}.self_attn"
        widths = {"q": heads * dim, "k": config.kv_heads * dim, "v": config.kv_heads * dim}

        self.ops = build.ops
        self.attention_norm = build.norm(f"{name}.input_layernorm", hidden, eps)
        self.qkv = build.linear(
            hidden,
            {f"{attention}.{p}_proj": n for p, n in widths.items()},
            bias=config.qkv_bias,
            split="outputs",
        )
        qk_norms = None
        if config.qk_norm:
            q_norm, k_norm = (build.norm(f"{attention}.{p}_norm", dim, eps) for p in "qk")
            qk_norms = q_norm, k_norm
        self.attention = AttentionLayer(
            index, heads // build.world_size, dim, rope, config.window(index), qk_norms
        )
        self.output = build.linear(
            heads * dim, {f"{attention}.o_proj": hidden}, bias=config.attention_bias, split="inputs"
        )
        self.mlp_norm = build.norm(f"{name}.post_attention_layernorm", hidden, eps)
        self.mlp = config.mlp(build, f"{name}.mlp", index)

    def attend(self, hidden: Tensor, batch: PagedBatch) -> Tensor:
        return self.ops.attention(self.qkv(hidden, self.attention_norm), self.attention, batch)

    def add_to(self, hidden: Tensor, attended: Tensor) -> None:
        self.output.add_to(hidden, attended)
        self.mlp.add_to(hidden, self.mlp_norm)


class Decoder:
    def __init__(self, config: LlamaConfig, build: Builder) -> None:
        hidden, depth = config.hidden_size, config.num_hidden_layers
        scaling = config.rope_scaling or config.rope_parameters or RopeParameters()
        rope = build.rope(scaling, config.rope_theta, config.head_size)
        kv_heads = config.kv_heads // build.world_size
        block = build.ops.kv_block(depth, kv_heads, config.head_size, build.dtype)
        windows = [config.window(index) or 0 for index in range(depth)]
        window = max(windows) if all(windows) else None

        self.state_groups = [StateGroup("attention", "attention", block, window)]
        self.embedding, self.head = build.embedding_and_head(config, hidden)
        self.layers = [Layer(config, build, index, rope) for index in range(depth)]
        self.norm = build.norm("model.norm", hidden, config.rms_norm_eps)

    def forward(
        self, token_ids: Tensor, state: Sequence[PagedBatch], every_row: bool = True
    ) -> Tensor:
        hidden, [batch], last = self.embedding.rows(token_ids), state, self.layers[-1]
        for layer in self.layers[:-1]:
            layer.add_to(hidden, layer.attend(hidden, batch))
        attended = last.attend(hidden, batch)
        if every_row or batch.chunks.shape[0] == hidden.shape[0]:
            last.add_to(hidden, attended)
        else:  # Later tokens need only the other rows' KV.
            ends = batch.chunks[:, 0] + batch.chunks[:, 1] - 1
            last.add_to(wanted := hidden[ends], attended[ends])
            hidden[ends] = wanted
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden, self.norm)
