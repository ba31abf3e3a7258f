"""gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from hookspecs import Count
from hookspecs.llama import Attention, WindowedConfig
from hookspecs.models import Builder, FeedForward, Positive
from hookspecs.ops import Norm

YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOssConfig(WindowedConfig, frozen=True, kw_only=True):
    max_position_embeddings: Count = 131_072
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    rms_norm_eps: float = 1e-5
    attention_bias: bool = True
    rope_theta: Positive = 150_000.0
    sliding_window: Count | None = 128
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts_per_tok > self.num_local_experts:
            raise ValueError("num_experts_per_tok is above num_local_experts")

    @classmethod
    def parse(cls, raw_config: Mapping[str, Any]) -> Self:
        """Without RoPE parameters, it has the released models'."""
        given = raw_config.get("rope_scaling") or raw_config.get("rope_parameters")
        return super().parse(raw_config if given else {**raw_config, "rope_scaling": YARN})

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.group(layer) == "sliding_attention" else None

    def group(self, layer: int) -> str:
        """The sliding layers have their own, so that it can free what has left their window."""
        if self.layer_types:
            return self.layer_types[layer]
        return "full_attention" if layer % 2 else "sliding_attention"

    def attention(self, build: Builder, name: str, layer: int, rope: Tensor) -> Attention:
        plain, heads = super().attention(build, name, layer, rope), self.num_attention_heads
        sinks = build.tensor(f"{name}.sinks", heads, split=[heads])
        return replace(plain, layer=replace(plain.layer, sinks=sinks))

    def mlp(self, build: Builder, name: str, layer: int) -> FeedForward:
        return Mixture(self, build, name)


class Mixture:
    def __init__(self, config: GptOssConfig, build: Builder, name: str) -> None:
        hidden, inner, count = (
            config.hidden_size,
            config.intermediate_size,
            config.num_local_experts,
        )
        self.ops, self.config = build.ops, config
        self.router = build.linear(hidden, {f"{name}.router": count}, bias=True, exact=True)
        name = f"{name}.experts"
        self.experts = build.experts(name, count, hidden, inner, self._gate, interleaved=True)
        self.down_bias = build.tensor(f"{name}.down_proj_bias", count, hidden)
        self.bias = torch.empty(count, 2 * inner // build.world_size, device=build.ops.device)
        # Ranks share out a weight's first axis, so it is declared transposed.
        stored, own = f"{name}.gate_up_proj_bias", self.bias.T
        build.weight(stored, (2 * inner, count), own.copy_, split=[inner] * 2, read=lambda: own)
        build.unpack(stored, (count, 2 * inner), [stored], _gate_then_up)

    def __call__(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        x = self.ops.normalize(x, norm) if norm else x
        routes = self.ops.route(self.router(x), self.config.num_experts_per_tok, True)
        biases = self.down_bias[routes.ids].mul_(routes.weights[:, :, None])
        return sum(biases.unbind(1), self.experts(x, routes))

    def add_to(self, hidden: Tensor, norm: Norm) -> None:
        hidden += self(hidden, norm)

    def _gate(self, outputs: Tensor, experts: Tensor) -> Tensor:
        limit = self.config.swiglu_limit
        gate, up = outputs.add_(self.bias.index_select(0, experts)).clamp_(max=limit).chunk(2, 1)
        gated = self.ops.activate(gate, "sigmoid", self.config.swiglu_alpha, times=gate)
        return gated.mul_(up.clamp_(min=-limit).add_(1))


def _gate_then_up(bias: Tensor) -> list[Tensor]:
    return [torch.cat([bias.T[::2], bias.T[1::2]])]
