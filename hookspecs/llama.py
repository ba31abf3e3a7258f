"""Llama's decoder, for the families that vary it. Since API 1.1.

Each layer normalizes its input, mixes tokens, normalizes again, and runs a feed-forward network. A
family subclasses `LlamaConfig`, and overrides the fields and methods in which it differs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, Protocol

from hookspecs.models import (
    Builder,
    FeedForward,
    ModelConfig,
    Network,
    Positive,
    RopeParameters,
    StateGroup,
)
from hookspecs.ops import AttentionLayer, Linear, Norm, Ops, PagedBatch
from hookspecs.options import Count

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["Attention", "LlamaConfig", "Mixer", "WindowedConfig"]


class Mixer(Protocol):
    """The half of a layer that lets a token see those before it."""

    @property
    def output(self) -> Linear: ...

    def mix(self, x: Tensor, norm: Norm, batch: PagedBatch) -> Tensor:
        """The input of `output`."""


@dataclass
class Attention:
    """Implements `Mixer`."""

    ops: Ops
    qkv: Linear
    layer: AttentionLayer
    output: Linear

    def mix(self, x: Tensor, norm: Norm, batch: PagedBatch) -> Tensor:
        return self.ops.attention(self.qkv(x, norm), self.layer, batch)


class LlamaConfig(ModelConfig, frozen=True, kw_only=True):
    """In its methods, `layer` is a layer's number, and `name` is the module's in the checkpoint."""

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

    takes_media: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if self.head_size % 2:
            raise ValueError("head_dim is odd, but RoPE rotates pairs")
        if self.rotary_dim % 2 or not self.rotary_dim:
            raise ValueError("partial_rotary_factor does not leave whole pairs of head_dim")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> RopeParameters:
        return self.rope_scaling or self.rope_parameters or RopeParameters()

    @property
    def rotary_dim(self) -> int:
        """How many of a head's first elements RoPE turns."""
        return self.head_size

    @property
    def qk_norm(self) -> bool:
        return False

    @property
    def qkv_bias(self) -> bool:
        return self.attention_bias

    @property
    def output_bias(self) -> bool:
        return self.attention_bias

    @property
    def most_ranks(self) -> int:
        return math.gcd(self.kv_heads, self.intermediate_size)

    @property
    def capturable(self) -> bool:
        return True

    def weight_name(self, stored: str) -> str | None:
        """A model that was saved without its head, as embedding models are, has no `model.`."""
        bare = stored.startswith(("embed_tokens.", "layers.", "norm."))
        return super().weight_name(f"model.{stored}" if bare else stored)

    def window(self, layer: int) -> int | None:
        return None

    def group(self, layer: int) -> str:
        """The name of the state group that holds a layer's state."""
        return "attention"

    def slot(self, layer: int) -> int:
        """A layer's number among those of its group."""
        return [self.group(earlier) for earlier in range(layer)].count(self.group(layer))

    def state_group(self, build: Builder, name: str, layers: Sequence[int]) -> StateGroup:
        kv_heads = self.kv_heads // build.world_size
        block = build.ops.kv_block(len(layers), kv_heads, self.head_size, build.dtype)
        windows = [self.window(layer) or 0 for layer in layers]
        return StateGroup(name, "attention", block, max(windows) if all(windows) else None)

    def qkv_parts(self, name: str) -> dict[str, int | Sequence[int]]:
        """For `Builder.linear`."""
        heads = {"q": self.num_attention_heads, "k": self.kv_heads, "v": self.kv_heads}
        return {f"{name}.{part}_proj": count * self.head_size for part, count in heads.items()}

    def attention(self, build: Builder, name: str, layer: int, rope: Tensor) -> Attention:
        hidden, heads, dim = self.hidden_size, self.num_attention_heads, self.head_size
        qkv = build.linear(hidden, self.qkv_parts(name), bias=self.qkv_bias, split="outputs")
        qk_norms = None
        if self.qk_norm:
            q_norm, k_norm = (build.norm(f"{name}.{p}_norm", dim, self.rms_norm_eps) for p in "qk")
            qk_norms = q_norm, k_norm
        settings = AttentionLayer(
            self.slot(layer), heads // build.world_size, dim, rope, self.window(layer), qk_norms
        )
        output = build.linear(
            heads * dim, {f"{name}.o_proj": hidden}, bias=self.output_bias, split="inputs"
        )
        return Attention(build.ops, qkv, settings, output)

    def mixer(self, build: Builder, name: str, layer: int, rope: Tensor) -> Mixer:
        """Here `name` is the whole layer's."""
        return self.attention(build, f"{name}.self_attn", layer, rope)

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
    def __init__(
        self, config: LlamaConfig, build: Builder, index: int, rope: Tensor, group: int
    ) -> None:
        name, hidden, eps = f"model.layers.{index}", config.hidden_size, config.rms_norm_eps
        self.group = group
        self.mixer_norm = build.norm(f"{name}.input_layernorm", hidden, eps)
        self.mixer = config.mixer(build, name, index, rope)
        self.mlp_norm = build.norm(f"{name}.post_attention_layernorm", hidden, eps)
        self.mlp = config.mlp(build, f"{name}.mlp", index)

    def mix(self, hidden: Tensor, state: Sequence[PagedBatch]) -> Tensor:
        return self.mixer.mix(hidden, self.mixer_norm, state[self.group])

    def add_to(self, hidden: Tensor, mixed: Tensor) -> None:
        self.mixer.output.add_to(hidden, mixed)
        self.mlp.add_to(hidden, self.mlp_norm)


class Decoder:
    def __init__(self, config: LlamaConfig, build: Builder) -> None:
        hidden, layers = config.hidden_size, range(config.num_hidden_layers)
        rope = build.rope(config.rope, config.rope_theta, config.rotary_dim)
        groups = sorted({config.group(layer) for layer in layers})

        self.ops = build.ops
        self.state_groups = [
            config.state_group(build, name, [i for i in layers if config.group(i) == name])
            for name in groups
        ]
        self.embedding, self.head = build.embedding_and_head(config, hidden)
        self.layers = [Layer(config, build, i, rope, groups.index(config.group(i))) for i in layers]
        self.norm = build.norm("model.norm", hidden, config.rms_norm_eps)

    def forward(
        self, token_ids: Tensor, state: Sequence[PagedBatch], every_row: bool = True
    ) -> Tensor:
        hidden = state[0].with_media(self.embedding.rows(token_ids))
        chunks, last = state[0].chunks, self.layers[-1]
        for layer in self.layers[:-1]:
            layer.add_to(hidden, layer.mix(hidden, state))
        mixed = last.mix(hidden, state)
        if every_row or chunks.shape[0] == hidden.shape[0]:
            last.add_to(hidden, mixed)
        else:  # Later tokens need only the other rows' state.
            ends = chunks[:, 0] + chunks[:, 1] - 1
            last.add_to(wanted := hidden[ends], mixed[ends])
            hidden[ends] = wanted
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden, self.norm)

    def final_hidden(self, hidden: Tensor) -> Tensor:
        return self.ops.normalize(hidden, self.norm)
