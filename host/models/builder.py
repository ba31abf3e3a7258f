"""Makes a model's layers on a back end, and records which tensor fills each of them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor

from hookspecs.checkpoints import StoredTensor
from hookspecs.models import FeedForward, Fused, Lookup, ModelConfig, RopeParameters, Table
from hookspecs.ops import Experts, Gate, Gating, Linear, Norm
from host.models.mlp import Mixture, Mlp
from host.models.parallel import Ranks, SplitExperts, SplitInputs, SplitVocabulary
from host.models.rope import rope_table, takes_long_factors
from host.models.table import EmbeddingTable
from host.models.unpack import unpacked
from host.models.variants import Site, Sites, Variants, VariedLinear
from host.models.weight import FLOATS, Index, RemoteRows, RowsWanted, Weight, read_rows, shape_at
from host.ops.interface import HostOps, LoadableLinear


@dataclass
class ModelBuilder:
    """Implements `hookspecs.models.Builder`."""

    ops: HostOps
    dtype: torch.dtype
    max_positions: int
    max_tokens: int
    """Of one pass."""
    ranks: Ranks
    quantized: bool = False
    in_int16: bool = False
    """Whether matrices are held in int16, for `--precision fast`."""
    packs: bool = False
    """Whether the checkpoint has quantized matrices, and the back end keeps them so."""
    rounds: bool = True
    """Whether, beside those, its other matrices are rounded to `dtype`, or keep their own."""
    stored: Mapping[str, StoredTensor] = field(default_factory=dict)
    """The checkpoint's tensors."""
    provide: Callable[["ModelBuilder", RowsWanted], RemoteRows | None] = lambda *_: None
    """Asks whether a plugin holds a table."""
    weights: dict[str, Weight] = field(default_factory=dict)
    """Their order is part of the fingerprint, so changing it would orphan stored KV."""
    tables: list[EmbeddingTable] = field(default_factory=list)
    choices: set[str] = field(default_factory=set)
    """What the server's settings have decided about the model. It is part of the fingerprint."""
    callbacks: list[Callable[[], object]] = field(default_factory=list)

    @property
    def world_size(self) -> int:
        return self.ranks.size

    @cached_property
    def variants(self) -> Variants:
        return Variants(self.ops)

    def linear(
        self,
        inputs: int,
        parts: Mapping[str, int | Sequence[int]],
        *,
        bias: bool = False,
        gate: Gate | None = None,
        split: Literal["inputs", "outputs"] | None = None,
        head_dim: int = 1,
        exact: bool = False,
    ) -> Linear:
        ranks = self.ranks
        split = split if ranks.size > 1 else None
        width = inputs // ranks.size if split == "inputs" else inputs
        sections = [[n] if isinstance(n, int) else n for n in parts.values()]
        shares = [self._own(one if split == "outputs" else None, head_dim) for one in sections]
        sizes = [shape_at([sum(one)], rows)[0] for one, rows in zip(sections, shares, strict=True)]
        held = self.layer(width, sizes, gate, exact)
        varied = VariedLinear(" or ".join(parts), held, sizes, self.variants)
        summed = SplitInputs(held, varied, ranks) if split == "inputs" else None
        layer = summed or held
        for part, name in enumerate(parts):
            outputs, rows = sum(sections[part]), shares[part]
            own = (slice(None), ranks.share(inputs)) if split == "inputs" else rows
            weight = self.part_of(held, part, (outputs, inputs), own, sum(sizes[:part]))
            self.matrix(f"{name}.weight", _varying(weight, varied, part), exact)
            if bias:
                load, read = partial(layer.load_bias, part), partial(layer.bias, part)
                self.weights[f"{name}.bias"] = Weight(
                    (outputs,), torch.float32, load, rows, read=read, scattered=split == "inputs"
                )
        return summed or varied

    def embedding_and_head(self, config: ModelConfig, width: int) -> tuple[Linear, Linear]:
        table, head = (name.removesuffix(".weight") for name in config.embedding_names)
        embedding = self._vocabulary(table, config.vocab_size, width)
        if config.tie_word_embeddings:
            return embedding, embedding
        return embedding, self._vocabulary(head, config.vocab_size, width)

    def norm(self, name: str, width: int, eps: float, *, plus: int = 0, streams: int = 1) -> Norm:
        scales = torch.empty(streams * width, device=self.ops.device)
        self.weight(
            f"{name}.weight",
            (len(scales),),
            lambda values: scales.copy_(values + plus),
            read=lambda: scales - plus,
        )
        return Norm(scales, eps, streams)

    def mlp(
        self, name: str, width: int, inner: int, gate: Gate = "silu", *, bias: bool = False
    ) -> FeedForward:
        parts = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        gate_up = self.linear(width, parts, bias=bias, gate=gate, split="outputs")
        down = self.linear(inner, {f"{name}.down_proj": width}, bias=bias, split="inputs")
        return Mlp(gate_up, down)

    def experts(
        self,
        name: str,
        count: int,
        width: int,
        inner: int,
        gate: Gate | Gating = "silu",
        *,
        interleaved: bool = False,
    ) -> Experts:
        share = inner // self.ranks.size
        experts = self.ops.experts(count, width, share, self._matrix_dtype(), gate)
        rows = (self.ranks.share(inner),) if self.ranks.size > 1 else ()
        columns = (slice(None), *rows) if rows else ()

        def stack(kind: str, outputs: int, inputs: int, *at: int | slice) -> Fused:
            shape = (count, inputs, outputs) if interleaved else (count, outputs, inputs)
            return Fused(f"{name}.{kind}_proj", shape, at, interleaved)

        for e in range(count):
            for part, which in enumerate(["gate", "up"]):
                weight = self.part_of(experts.gate_up[e], part, (inner, width), rows, part * share)
                half = slice(part * inner, (part + 1) * inner)
                outputs = slice(part, None, 2) if interleaved else half
                fused = stack("gate_up", 2 * inner, width, e, outputs)
                self.matrix(f"{name}.{e}.{which}_proj.weight", replace(weight, fused=fused))
            weight = self.part_of(experts.down[e], 0, (width, inner), columns)
            fused = stack("down", width, inner, e)
            self.matrix(f"{name}.{e}.down_proj.weight", replace(weight, fused=fused))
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
        if takes_long_factors(parameters, self.max_positions):
            self.choices.add("long_factor")
        return rope_table(parameters, theta, width, self.max_positions, self.ops.device)

    def table(self, name: str, rows: int, width: int, lookup: Lookup | None = None) -> Table:
        self.tables.append(table := EmbeddingTable(self, name, rows, width, lookup))
        return table

    def tensor(
        self,
        name: str,
        *shape: int,
        dtype: torch.dtype | None = None,
        split: Sequence[int] | None = None,
    ) -> Tensor:
        own = shape_at(shape, self._own(split))
        tensor = torch.empty(own, dtype=dtype or torch.float32, device=self.ops.device)
        self.weight(name, shape, tensor.copy_, dtype=dtype, split=split, read=lambda: tensor)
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
        split: Sequence[int] | None = None,
        read: Callable[[], Tensor] | None = None,
    ) -> None:
        own, dtype = self._own(split), dtype or torch.float32
        read = read if fixed is None else lambda: fixed[own]
        self.weights[name] = Weight(shape, dtype, load, own, fused, fixed, read=read)

    def unpack(
        self,
        name: str,
        shape: tuple[int, ...],
        into: Sequence[str],
        split: Callable[[Tensor], Sequence[Tensor]],
    ) -> None:
        targets = [self.weights[one] if one == name else self.weights.pop(one) for one in into]
        self.weights[name] = whole = unpacked(shape, targets, split)
        if whole.packs:
            self.matrix(name, replace(whole, packs=False), not all(one.packs for one in targets))

    def has_tensor(self, name: str) -> bool:
        return name in self.stored

    def when_loaded(self, callback: Callable[[], object]) -> None:
        self.callbacks.append(callback)

    def layer(
        self, inputs: int, parts: Sequence[int], gate: Gate | None = None, exact: bool = False
    ) -> LoadableLinear:
        return self.ops.linear(inputs, parts, self._matrix_dtype(exact), gate=gate)

    def part_of(
        self, layer: LoadableLinear, part: int, shape: tuple[int, int], own: Index, first: int = 0
    ) -> Weight:
        """The weight in a part of a `layer`, which begins at the layer's row `first`."""
        rows, inputs = shape_at(shape, own)
        read = partial(read_rows, layer, range(first, first + rows), inputs, self.ops.device)
        return Weight(shape, self.dtype, partial(layer.load, part), own, read=read)

    def matrix(self, name: str, weight: Weight, exact: bool = False) -> None:
        """Record a `layer`'s weight. An exact one is dequantized, so its inputs stay floats."""
        stored = self.stored.get(name) or self.stored.get(weight.fused.name if weight.fused else "")
        weight = replace(weight, quantized=self.quantized and not exact)
        if self.packs and not exact:
            weight = replace(weight, packs=True, packed_bytes=stored.packed_bytes if stored else 0)
        if self.packs and stored and not self.rounds:
            weight = replace(
                weight, dtype=stored.dtype if stored.dtype in FLOATS else torch.float32
            )
        self.weights[name] = weight

    def _own(self, sections: Sequence[int] | None, head_dim: int = 1) -> Index:
        return (self.ranks.rows(sections, head_dim),) if sections and self.ranks.size > 1 else ()

    def _matrix_dtype(self, exact: bool = False) -> torch.dtype | None:
        if self.packs:
            return None
        if exact or not (self.quantized or self.in_int16):
            return self.dtype
        return torch.int8 if self.quantized else torch.int16

    def _vocabulary(self, name: str, tokens: int, width: int) -> Linear:
        """An embedding table or a head. It is split across the ranks, but gives whole results."""
        if self.ranks.size == 1:
            return self.linear(width, {name: tokens})
        length = math.ceil(tokens / self.ranks.size)
        own = self.layer(width, [length])
        varied = VariedLinear(name, own, [length], self.variants)
        layer = SplitVocabulary(own, varied, self.ranks, tokens, length)
        weight = self.part_of(own, 0, (tokens, width), (self.ranks.share(tokens),))
        self.matrix(
            f"{name}.weight", replace(_varying(weight, varied, 0), load=partial(layer.load, 0))
        )
        return layer


def _varying(weight: Weight, layer: VariedLinear, part: int) -> Weight:
    own: Any = weight.own
    return replace(weight, sites=partial(Sites, weight.shape, [Site(layer, part, *own)]))
