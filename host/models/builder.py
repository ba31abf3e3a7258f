"""Makes a model's layers on a back end, and records which tensor fills each of them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from hookspecs.models import FeedForward, Fused, ModelConfig, RopeParameters, Table
from hookspecs.ops import Experts, Gate, Linear, Norm
from host.models.mlp import Mixture, Mlp
from host.models.parallel import Ranks, SplitExperts, SplitInputs, SplitVocabulary
from host.models.rope import rope_table
from host.models.table import EmbeddingTable
from host.models.weight import Rows, RowsWanted, Stored, Weight
from host.ops.interface import HostOps


@dataclass
class ModelBuilder:
    """Implements `hookspecs.models.Builder`."""

    ops: HostOps
    dtype: torch.dtype
    max_positions: int
    ranks: Ranks
    quantized: bool = False
    stored: Mapping[str, Stored] = field(default_factory=dict)
    """The checkpoint's tensors."""
    provide: Callable[["ModelBuilder", RowsWanted], Rows | None] = lambda *_: None
    """Asks whether a plugin holds a table."""
    weights: dict[str, Weight] = field(default_factory=dict)
    """Their order is part of the fingerprint, so changing it would orphan stored KV."""
    callbacks: list[Callable[[], object]] = field(default_factory=list)

    @property
    def world_size(self) -> int:
        return self.ranks.size

    def linear(
        self,
        inputs: int,
        parts: Mapping[str, int],
        *,
        bias: bool = False,
        gate: Gate | None = None,
        split: Literal["inputs", "outputs"] | None = None,
        exact: bool = False,
    ) -> Linear:
        ranks = self.ranks
        split = split if ranks.size > 1 else None
        width = inputs // ranks.size if split == "inputs" else inputs
        sizes = [n // ranks.size if split == "outputs" else n for n in parts.values()]
        dtype = self.dtype if exact else self._matrix_dtype
        layer = self.ops.linear(width, sizes, dtype, gate=gate)
        if split == "inputs":
            layer = SplitInputs(layer, ranks)
        for part, (name, outputs) in enumerate(parts.items()):
            rows = (ranks.share(outputs),) if split == "outputs" else ()
            own = (slice(None), ranks.share(inputs)) if split == "inputs" else rows
            load = partial(layer.load, part)
            self.weights[f"{name}.weight"] = Weight(
                (outputs, inputs), self.dtype, load, own, quantized=dtype == torch.int8
            )
            if bias:
                load = partial(layer.load_bias, part)
                self.weights[f"{name}.bias"] = Weight((outputs,), torch.float32, load, rows)
        return layer

    def embedding_and_head(self, config: ModelConfig, width: int) -> tuple[Linear, Linear]:
        table, head = (name.removesuffix(".weight") for name in config.embedding_names)
        embedding = self._vocabulary(table, config.vocab_size, width)
        if config.tie_word_embeddings:
            return embedding, embedding
        return embedding, self._vocabulary(head, config.vocab_size, width)

    def norm(self, name: str, width: int, eps: float, *, plus: int = 0, streams: int = 1) -> Norm:
        scales = torch.empty(streams * width, device=self.ops.device)
        self.weight(f"{name}.weight", (len(scales),), lambda values: scales.copy_(values + plus))
        return Norm(scales, eps, streams)

    def mlp(
        self, name: str, width: int, inner: int, gate: Gate = "silu", *, bias: bool = False
    ) -> FeedForward:
        parts = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        gate_up = self.linear(width, parts, bias=bias, gate=gate, split="outputs")
        down = self.linear(inner, {f"{name}.down_proj": width}, bias=bias, split="inputs")
        return Mlp(gate_up, down)

    def experts(
        self, name: str, count: int, width: int, inner: int, gate: Gate = "silu"
    ) -> Experts:
        experts = self.ops.experts(count, width, inner // self.ranks.size, self._matrix_dtype, gate)
        rows = (self.ranks.share(inner),) if self.ranks.size > 1 else ()
        columns = (slice(None), *rows) if rows else ()
        gate_up = partial(Fused, f"{name}.gate_up_proj", (count, 2 * inner, width))
        down = partial(Fused, f"{name}.down_proj", (count, width, inner))
        place = partial(Weight, quantized=self.quantized)
        for e in range(count):
            for part, which in enumerate(["gate", "up"]):
                load = partial(experts.gate_up[e].load, part)
                fused = gate_up((e, slice(part * inner, (part + 1) * inner)))
                weight = place((inner, width), self.dtype, load, rows, fused)
                self.weights[f"{name}.{e}.{which}_proj.weight"] = weight
            load = partial(experts.down[e].load, 0)
            weight = place((width, inner), self.dtype, load, columns, down((e,)))
            self.weights[f"{name}.{e}.down_proj.weight"] = weight
        return SplitExperts(experts, self.ranks) if rows else experts

    def mixture(
        self,
        name: str,
        width: int,
        inner: int,
        *,
        count: int,
        top_k: int,
        renormalize: bool,
        shared_inner: int = 0,
    ) -> FeedForward:
        experts = self.experts(f"{name}.experts", count, width, inner)
        gates, shared = {f"{name}.gate": count}, None
        if shared_inner:
            shared = self.mlp(f"{name}.shared_expert", width, shared_inner)
            gates[f"{name}.shared_expert_gate"] = 1
        router = self.linear(width, gates, exact=True)
        return Mixture(self.ops, router, experts, shared, count, top_k, renormalize)

    def rope(self, parameters: RopeParameters, theta: float, width: int) -> Tensor:
        return rope_table(parameters, theta, width, self.max_positions, self.ops.device)

    def table(self, name: str, rows: int, width: int, rows_per_token: int = 1) -> Table:
        return EmbeddingTable(self, name, rows, width, rows_per_token)

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype or torch.float32, device=self.ops.device)
        self.weight(name, shape, tensor.copy_, dtype=dtype)
        return tensor

    def weight(
        self,
        name: str,
        shape: tuple[int, ...],
        load: Callable[[Tensor], object],
        *,
        dtype: torch.dtype | None = None,
        fused: Fused | None = None,
        fixed: Tensor | None = None,
    ) -> None:
        self.weights[name] = Weight(shape, dtype or torch.float32, load, fused=fused, fixed=fixed)

    def unpack(
        self,
        name: str,
        shape: tuple[int, ...],
        into: Sequence[str],
        split: Callable[[Tensor], Sequence[Tensor]],
    ) -> None:
        targets = [self.weights[one] if one == name else self.weights.pop(one) for one in into]

        def load(values: Tensor) -> None:
            for target, piece in zip(targets, split(values), strict=True):
                target.load(piece[target.own])

        self.weights[name] = replace(targets[0], shape=shape, load=load, own=(), fused=None)

    def has_tensor(self, name: str) -> bool:
        return name in self.stored

    def when_loaded(self, callback: Callable[[], object]) -> None:
        self.callbacks.append(callback)

    @property
    def _matrix_dtype(self) -> torch.dtype:
        return torch.int8 if self.quantized else self.dtype

    def _vocabulary(self, name: str, tokens: int, width: int) -> Linear:
        """An embedding table or a head. It is split across the ranks, but gives whole results."""
        if self.ranks.size == 1:
            return self.linear(width, {name: tokens})
        length = math.ceil(tokens / self.ranks.size)
        own = self.ops.linear(width, [length], self._matrix_dtype)
        layer = SplitVocabulary(own, self.ranks, tokens, length)
        load, rows = partial(layer.load, 0), (self.ranks.share(tokens),)
        self.weights[f"{name}.weight"] = Weight(
            (tokens, width), self.dtype, load, rows, quantized=self.quantized
        )
        return layer
