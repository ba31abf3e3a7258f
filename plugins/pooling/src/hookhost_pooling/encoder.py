"""BERT's network. A batch's sequences are packed end to end, so nothing is padded."""

import math
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from hookhost_pooling.families import BertConfig
from hookspecs.models import Builder, StateGroup
from hookspecs.ops import Activation, LayerNorm, PagedBatch

ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu_erf",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "silu": "silu",
}
BUCKETS, EXACT_DISTANCES, FARTHEST = 32, 8, 128


def layer_norm(build: Builder, name: str, width: int, eps: float) -> LayerNorm:
    return LayerNorm(
        build.tensor(f"{name}.weight", width), build.tensor(f"{name}.bias", width), eps
    )


def relative_buckets(positions: int) -> Tensor:
    """MPNet's bucket for each key's position less its query's, from the lowest up."""
    offsets = torch.arange(1 - positions, positions)
    distances, half = offsets.abs(), BUCKETS // 2
    reach = (distances.clamp(min=1) / EXACT_DISTANCES).log() / math.log(FARTHEST / EXACT_DISTANCES)
    far = (EXACT_DISTANCES + (reach * (half - EXACT_DISTANCES)).long()).clamp(max=half - 1)
    return distances.where(distances < EXACT_DISTANCES, far) + half * (offsets > 0)


class Embeddings:
    def __init__(self, config: BertConfig, build: Builder) -> None:
        def table(kind: str, rows: int) -> Tensor:
            name = f"embeddings.{kind}_embeddings.weight"
            return build.tensor(name, rows, config.hidden_size, dtype=build.dtype)

        self.ops, self.first_position = build.ops, config.first_position
        self.words = table("word", config.vocab_size)
        self.places = table("position", config.first_position + config.max_position_embeddings)
        self.types = table("token_type", config.type_vocab_size) if config.has_token_types else None
        eps = config.layer_norm_eps
        self.norm = layer_norm(build, "embeddings.LayerNorm", config.hidden_size, eps)

    def __call__(self, token_ids: Tensor, batch: PagedBatch) -> Tensor:
        hidden = self.words.index_select(0, token_ids).float()
        if self.types is not None and batch.token_types is not None:
            hidden += self.types.index_select(0, batch.token_types.clamp(max=len(self.types) - 1))
        hidden += self.places.index_select(0, self._positions(token_ids, batch))
        return self.ops.layer_norm(hidden, self.norm)

    def _positions(self, token_ids: Tensor, batch: PagedBatch) -> Tensor:
        rows = torch.arange(len(token_ids), device=token_ids.device)
        positions = batch.positions(rows)
        if not self.first_position:
            return positions
        padding = self.first_position - 1
        counted = (token_ids != padding).long()
        before = counted.cumsum(0) - counted
        return (before - before[rows - positions] + 1) * counted + padding


class Layer:
    def __init__(self, config: BertConfig, build: Builder, name: str) -> None:
        width, inner, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps
        *qkv, output, norm = (f"{name}.attention.{part}" for part in config.attention_names)
        self.ops, self.heads = build.ops, config.num_attention_heads
        self.activation = ACTIVATIONS.get(config.hidden_act)
        self.qkv = build.linear(width, dict.fromkeys(qkv, width), bias=True)
        self.output = build.linear(width, {output: width}, bias=True)
        self.attention_norm = layer_norm(build, norm, width, eps)
        self.up = build.linear(width, {f"{name}.intermediate.dense": inner}, bias=True)
        self.down = build.linear(inner, {f"{name}.output.dense": width}, bias=True)
        self.mlp_norm = layer_norm(build, f"{name}.output.LayerNorm", width, eps)

    def __call__(self, hidden: Tensor, batch: PagedBatch, bias: Tensor | None) -> Tensor:
        ops = self.ops
        self.output.add_to(hidden, ops.encoder_attention(self.qkv(hidden), self.heads, batch, bias))
        hidden = ops.layer_norm(hidden, self.attention_norm)
        inner = self.up(hidden)
        inner = ops.activate(inner, self.activation) if self.activation else inner.relu_()
        self.down.add_to(hidden, inner)
        return ops.layer_norm(hidden, self.mlp_norm)


class Encoder:
    state_groups: Sequence[StateGroup] = ()

    def __init__(self, config: BertConfig, build: Builder) -> None:
        self.embeddings = Embeddings(config, build)
        names = (f"encoder.layer.{index}" for index in range(config.num_hidden_layers))
        self.layers = [Layer(config, build, name) for name in names]
        self.biases: Tensor | None = None
        if config.has_relative_bias:
            name = "encoder.relative_attention_bias.weight"
            self.biases = build.tensor(name, BUCKETS, config.num_attention_heads)
            self.buckets = relative_buckets(config.max_position_embeddings).to(build.ops.device)

    def forward(
        self, token_ids: Tensor, state: Sequence[PagedBatch], every_row: bool = True
    ) -> Tensor:
        [batch] = state
        bias = None if self.biases is None else self.biases[self.buckets].T.contiguous()
        hidden = self.embeddings(token_ids, batch)
        for layer in self.layers:
            hidden = layer(hidden, batch, bias)
        return hidden

    def final_hidden(self, hidden: Tensor) -> Tensor:
        return hidden

    def logits(self, hidden: Tensor) -> NoReturn:
        raise TypeError("an encoder has no logits")
