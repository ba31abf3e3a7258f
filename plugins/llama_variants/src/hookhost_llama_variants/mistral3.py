"""The text model of Mistral 3: Mistral, or Ministral 3, whose queries grow with their position."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor

from hookspecs import Count
from hookspecs.llama import Attention, LlamaConfig
from hookspecs.models import Builder, RopeParameters
from hookspecs.ops import Norm, PagedBatch


class Rope(RopeParameters, frozen=True):
    llama_4_scaling_beta: float | None = None


class Mistral3Config(LlamaConfig, frozen=True, kw_only=True):
    model_type: Literal["mistral", "ministral3"] = "mistral"
    max_position_embeddings: Count = 131_072
    num_key_value_heads: Count | None = 8
    sliding_window: Count | None = 4096
    rope_parameters: Rope | None = None
    rope_scaling: Rope | None = None

    @classmethod
    def parse(cls, raw_config: Mapping[str, Any]) -> Self:
        """Its defaults depend on the wrapper, and on which model that holds."""
        text = raw_config.get("text_config")
        text = text if isinstance(text, Mapping) else raw_config
        if text.get("model_type") == "ministral3":
            text = {"head_dim": 128, "rms_norm_eps": 1e-5, "sliding_window": None, **text}
        tied = raw_config.get("tie_word_embeddings", "text_config" in raw_config)
        return super().parse({"text_config": text, "tie_word_embeddings": tied})

    def window(self, layer: int) -> int | None:
        return self.sliding_window

    def attention(self, build: Builder, name: str, layer: int, rope: Tensor) -> Attention:
        plain = super().attention(build, name, layer, rope)
        parameters = self.rope_scaling or self.rope_parameters or Rope()
        if self.model_type == "mistral" or not (beta := parameters.llama_4_scaling_beta):
            return plain
        period = parameters.original_max_position_embeddings
        scales = [1 + beta * math.log1p(n) for n in range(math.ceil(len(rope) / period))]
        return ScaledAttention(
            **vars(plain), scales=torch.tensor(scales, device=rope.device), period=period
        )


@dataclass
class ScaledAttention(Attention):
    scales: Tensor
    """Of the queries, for each `period` positions."""
    period: int

    def mix(self, x: Tensor, norm: Norm, batch: PagedBatch) -> Tensor:
        qkv, positions = self.qkv(x, norm), batch.positions(torch.arange(len(x), device=x.device))
        queries = qkv[:, : self.layer.heads * self.layer.head_dim]
        queries *= self.scales[positions // self.period, None]
        return self.ops.attention(qkv, self.layer, batch)
