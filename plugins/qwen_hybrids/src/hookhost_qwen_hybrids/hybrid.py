"""What Qwen's recurrent hybrids share: the gated delta net, gated attention, and their state.

Their norms store each weight less one, except the delta net's own.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Literal, TypeVar

import torch
from torch import Tensor

from hookspecs import Count, Strip
from hookspecs.models import Builder, ModelConfig, Positive, RopeParameters, Share, StateGroup
from hookspecs.ops import (
    Activation,
    AttentionLayer,
    Block,
    Convolution,
    DeltaLayer,
    Norm,
    PagedBatch,
)

T = TypeVar("T")

Kind = Literal["linear_attention", "full_attention", "indexed_attention"]
KV, RECURRENT = 0, 1
"""Places among the state groups."""


class HybridConfig(ModelConfig, frozen=True, kw_only=True):
    max_position_embeddings: Count = 32_768
    hidden_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: Count = 256
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    layer_types: list[Kind] | None = None
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Count = 4
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    rope_theta: Positive = 10_000.0
    partial_rotary_factor: Share = 1.0
    rope_parameters: RopeParameters | None = None
    rope_scaling: RopeParameters | None = None  # The older name of rope_parameters.

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")
        if len(self.attends) != self.num_hidden_layers:
            raise ValueError("layer_types does not have num_hidden_layers entries")
        if len(set(self.attends)) < 2:
            raise ValueError("layer_types must have both linear_attention and another type")
        if self.rotary_dim % 2 or not self.rotary_dim:
            raise ValueError("partial_rotary_factor does not leave whole pairs of head_dim")
        if len(self.rope.mrope_section) not in (0, 3):
            raise ValueError("mrope_section does not have three entries")
        if self.rope.scaling == "proportional":
            raise ValueError("rope_type proportional is not supported in this family")

    @property
    def attends(self) -> list[bool]:
        """For each layer, whether it has attention and not a delta net."""
        if self.layer_types is not None:
            return [kind != "linear_attention" for kind in self.layer_types]
        return [(i + 1) % self.full_attention_interval == 0 for i in range(self.num_hidden_layers)]

    @property
    def capturable(self) -> bool:
        return True

    @property
    def rope(self) -> RopeParameters:
        return self.rope_scaling or self.rope_parameters or RopeParameters()

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * (self.rope.partial_rotary_factor or self.partial_rotary_factor))


class Layout:
    """Gives each layer its place in the state, while a model is built.

    With `split`, the ranks share out the heads. Without it, every rank runs all of them.
    """

    def __init__(self, config: HybridConfig, build: Builder, split: bool) -> None:
        self._config, self._build = config, build
        self.shards = build.world_size if split else 1
        self.kv_heads = max(config.num_key_value_heads // self.shards, 1)
        self._floats = 0
        self._strips: list[Strip] = []
        self.attention_layers = 0
        self.rope = build.rope(config.rope, config.rope_theta, config.rotary_dim)
        # A token has three positions, which are equal in text. The pairs take them in turn.
        counts, pairs = config.rope.mrope_section or (11, 11, 10), range(config.rotary_dim // 2)
        axes = [pair % 3 if pair // 3 < counts[pair % 3] else 0 for pair in pairs]
        self.axis_of_column = torch.tensor(axes * 2, device=build.ops.device)

    def take_layer(self) -> int:
        self.attention_layers += 1
        return self.attention_layers - 1

    def take_floats(self, rows: int, sections: Sequence[int]) -> int:
        """An offset in the recurrent block, for rows that hold this rank's share of each section.

        Each is on a cache line of its own.
        """
        offset, size = self._floats, torch.float32.itemsize
        widths = [section // self.shards for section in sections]
        for start, width in zip(accumulate(widths, initial=offset), widths, strict=False):
            self._strips.append(Strip(start * size, rows, sum(widths) * size, width * size))
        count = rows * sum(widths)
        self._floats += count + -count % 16
        return offset

    def split(self, how: T) -> T | None:
        """An argument `split` for the builder."""
        return how if self.shards > 1 else None

    def convolution(
        self, name: str, sections: Sequence[int], taps: int, dilation: int = 1
    ) -> Convolution:
        """Its channels are `sections`, end to end."""
        channels, shape = sum(sections) // self.shards, (sum(sections), 1, taps)
        weight = torch.empty(taps, channels, device=self._build.ops.device)
        stored, split = weight.T[:, None], self.split(sections)
        self._build.weight(f"{name}.weight", shape, stored.copy_, split=split, read=lambda: stored)
        return Convolution(self.take_floats((taps - 1) * dilation, sections), weight, dilation)

    def state_groups(self) -> list[StateGroup]:
        config, build = self._config, self._build
        shape = self.attention_layers, self.kv_heads, config.head_dim
        kv = build.ops.kv_block(*shape, build.dtype)
        kv_shards = config.num_key_value_heads // self.kv_heads
        recurrent = Block((self._floats,), torch.float32, tuple(self._strips))
        return [
            StateGroup("attention", "attention", kv, shards=kv_shards),
            StateGroup("recurrent", "recurrent", recurrent, shards=self.shards),
        ]


class DeltaNet:
    def __init__(
        self, config: HybridConfig, build: Builder, layout: Layout, name: str, gate: Activation
    ) -> None:
        key_heads, key_dim = config.linear_num_key_heads, config.linear_key_head_dim
        heads, value_dim = config.linear_num_value_heads, config.linear_value_head_dim
        hidden, inner, shards = config.hidden_size, heads * value_dim, layout.shards
        qkv = [key_heads * key_dim, key_heads * key_dim, inner]
        widths = {"qkv": qkv, "z": [inner], "b": [heads], "a": [heads]}
        parts = {f"{name}.in_proj_{part}": sections for part, sections in widths.items()}

        self.ops = build.ops
        self.widths = sum(qkv) // shards, (inner + 2 * heads) // shards
        self.input = build.linear(hidden, parts, split=layout.split("outputs"))
        self.convolution = layout.convolution(f"{name}.conv1d", qkv, config.linear_conv_kernel_dim)
        self.rule = DeltaLayer(
            layout.take_floats(1, [heads * build.ops.matrix_floats(key_dim, value_dim)]),
            key_heads // shards,
            key_dim,
            build.tensor(f"{name}.A_log", heads, split=layout.split([heads])),
            build.tensor(f"{name}.dt_bias", heads, split=layout.split([heads])),
            build.norm(f"{name}.norm", value_dim, config.rms_norm_eps),
            gate,
        )
        self.output = build.linear(
            inner, {f"{name}.out_proj": hidden}, split=layout.split("inputs")
        )

    def mix(self, x: Tensor, norm: Norm | None, state: Sequence[PagedBatch]) -> Tensor:
        """The input of `output`."""
        qkv, gates = self.input(x, norm).split_with_sizes(self.widths, 1)
        qkv = self.ops.convolve(qkv, self.convolution, state[RECURRENT])
        return self.ops.delta_rule(qkv, gates, self.rule, state[RECURRENT])


class GatedAttention:
    """Attention whose output passes through a sigmoid gate."""

    def __init__(self, config: HybridConfig, build: Builder, layout: Layout, name: str) -> None:
        heads, dim, eps = config.num_attention_heads, config.head_dim, config.rms_norm_eps
        q_norm, k_norm = (build.norm(f"{name}.{p}_norm", dim, eps, plus=1) for p in "qk")
        kv_width, bias = config.num_key_value_heads * dim, config.attention_bias
        widths = {"gate": heads * dim, "q": heads * dim, "k": kv_width, "v": kv_width}
        parts = {f"{name}.{p}_proj": n for p, n in widths.items()}
        hidden, own_heads = config.hidden_size, heads // layout.shards

        self.ops, self.rope, self.axis_of_column = build.ops, layout.rope, layout.axis_of_column
        self.widths = own_heads * dim, (own_heads + 2 * layout.kv_heads) * dim
        self.input = build.linear(
            hidden, parts, bias=bias, split=layout.split("outputs"), head_dim=dim
        )
        shapes = {"weight": (2 * heads * dim, hidden), "bias": (2 * heads * dim,)}
        for kind in shapes if bias else ["weight"]:
            stored, gate = f"{name}.q_proj.{kind}", f"{name}.gate_proj.{kind}"
            build.unpack(stored, shapes[kind], [stored, gate], partial(_deinterleave, heads))
        self.layer = AttentionLayer(
            layout.take_layer(), own_heads, dim, layout.rope, qk_norms=(q_norm, k_norm)
        )
        self.output = build.linear(
            heads * dim, {f"{name}.o_proj": hidden}, bias=bias, split=layout.split("inputs")
        )

    def visible(self, x: Tensor, norm: Norm | None, state: Sequence[PagedBatch]) -> Tensor | None:
        return None

    def mix(self, x: Tensor, norm: Norm | None, state: Sequence[PagedBatch]) -> Tensor:
        """The input of `output`."""
        gates, qkv = self.input(x, norm).split_with_sizes(self.widths, 1)
        layer = self.layer
        if (axes := state[KV].axes) is not None:
            rope = self.rope.gather(0, axes[:, self.axis_of_column].long())
            layer = replace(layer, rope=rope, rope_by_row=True)
        mixed = self.ops.attention(qkv, layer, state[KV], self.visible(x, norm, state))
        return self.ops.activate(gates, "sigmoid", times=mixed)


def _deinterleave(heads: int, values: Tensor) -> list[Tensor]:
    """The checkpoint's q_proj holds each head's query and then its gate."""
    return [half.flatten(0, 1) for half in values.unflatten(0, (heads, 2, -1)).unbind(1)]
