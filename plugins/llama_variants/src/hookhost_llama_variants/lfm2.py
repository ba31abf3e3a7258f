"""LFM2: Llama with a gated short convolution in place of most attention."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor

from hookspecs import Count
from hookspecs.llama import LlamaConfig, Mixer
from hookspecs.models import Builder, FeedForward, Positive, StateGroup
from hookspecs.ops import Block, Convolution, Norm, PagedBatch

FIELDS = {
    "norm_eps": "rms_norm_eps",
    "tie_embedding": "tie_word_embeddings",
    "block_ff_dim": "intermediate_size",
}
MODULES = {
    ".embedding_norm.": ".norm.",
    ".operator_norm.": ".input_layernorm.",
    ".ffn_norm.": ".post_attention_layernorm.",
    ".q_layernorm.": ".q_norm.",
    ".k_layernorm.": ".k_norm.",
    ".self_attn.out_proj.": ".self_attn.o_proj.",
    ".feed_forward.w1.": ".mlp.gate_proj.",
    ".feed_forward.w3.": ".mlp.up_proj.",
    ".feed_forward.w2.": ".mlp.down_proj.",
}
"""These two give Llama's names for its own."""


class Lfm2Config(LlamaConfig, frozen=True, kw_only=True):
    max_position_embeddings: Count = 128_000
    tie_word_embeddings: bool = True
    num_key_value_heads: Count | None = 8
    rms_norm_eps: float = 1e-5
    rope_theta: Positive = 1e6
    layer_types: list[Literal["conv", "full_attention"]] | None = None
    full_attn_idxs: list[int] | None = None  # The older form of layer_types.
    conv_L_cache: Count = 3
    conv_bias: bool = False
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Count = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layer_types and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError("layer_types has fewer than num_hidden_layers entries")
        if "attention" not in map(self.group, range(self.num_hidden_layers)):
            raise ValueError("layer_types has no full_attention layer")
        if self.conv_L_cache < 2:
            raise ValueError("conv_L_cache is below 2")

    @classmethod
    def parse(cls, raw_config: Mapping[str, Any]) -> Self:
        renamed = {new: raw_config[old] for old, new in FIELDS.items() if old in raw_config}
        return super().parse({**raw_config, **renamed})

    @property
    def qk_norm(self) -> bool:
        return True

    @property
    def inner(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        inner = 2 * self.intermediate_size // 3
        if self.block_ffn_dim_multiplier is None:
            return inner
        inner = int(self.block_ffn_dim_multiplier * inner)
        return inner + -inner % self.block_multiple_of

    @property
    def most_ranks(self) -> int:
        return math.gcd(self.kv_heads, self.inner, self.hidden_size)

    def weight_name(self, stored: str) -> str | None:
        for old, new in MODULES.items():
            stored = stored.replace(old, new)
        return super().weight_name(stored)

    def group(self, layer: int) -> str:
        if self.layer_types:
            attends = self.layer_types[layer] != "conv"
        else:
            attends = self.full_attn_idxs is None or layer in self.full_attn_idxs
        return "attention" if attends else "recurrent"

    def state_group(self, build: Builder, name: str, layers: Sequence[int]) -> StateGroup:
        if name == "attention":
            return super().state_group(build, name, layers)
        rows, channels = len(layers) * (self.conv_L_cache - 1), self.hidden_size // build.world_size
        return StateGroup(name, "recurrent", Block((rows * channels,), torch.float32).in_rows(rows))

    def mixer(self, build: Builder, name: str, layer: int, rope: Tensor) -> Mixer:
        if self.group(layer) == "attention":
            return super().mixer(build, name, layer, rope)
        return ShortConvolution(self, build, f"{name}.conv", self.slot(layer))

    def mlp(self, build: Builder, name: str, layer: int) -> FeedForward:
        return build.mlp(name, self.hidden_size, self.inner)


class ShortConvolution:
    """Has a gate before it and a gate after it. The ranks share out its channels."""

    def __init__(self, config: Lfm2Config, build: Builder, name: str, slot: int) -> None:
        hidden, taps, bias = config.hidden_size, config.conv_L_cache, config.conv_bias
        channels, parts = hidden // build.world_size, {f"{name}.in_proj": [hidden] * 3}
        weight = torch.empty(taps, channels, device=build.ops.device)
        stored, shape = weight.T[:, None], (hidden, 1, taps)
        build.weight(
            f"{name}.conv.weight", shape, stored.copy_, split=[hidden], read=lambda: stored
        )

        self.ops = build.ops
        self.input = build.linear(hidden, parts, bias=bias, split="outputs")
        self.convolution = Convolution(slot * (taps - 1) * channels, weight, 1, silu=False)
        self.bias = build.tensor(f"{name}.conv.bias", hidden, split=[hidden]) if bias else None
        self.output = build.linear(hidden, {f"{name}.out_proj": hidden}, bias=bias, split="inputs")

    def mix(self, x: Tensor, norm: Norm, batch: PagedBatch) -> Tensor:
        before, after, values = self.input(x, norm).chunk(3, 1)
        mixed = self.ops.convolve(before * values, self.convolution, batch)
        return (mixed if self.bias is None else mixed.add_(self.bias)).mul_(after)
