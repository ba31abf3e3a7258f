"""Qwen4-Exp: delta nets and sparse attention, experts, n-gram embeddings and hyper-connections.

Its residual is several streams, side by side in a row.
"""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Annotated, ClassVar, Literal

import torch
from msgspec import Meta
from torch import Tensor

from hookhost_qwen_hybrids.hybrid import RECURRENT, DeltaNet, GatedAttention, HybridConfig, Layout
from hookhost_qwen_hybrids.ngrams import ngram_lookup, primes_from
from hookspecs import Count
from hookspecs.models import Builder, Network, StateGroup
from hookspecs.ops import BLOCK_TOKENS, Block, IndexerLayer, Norm, PagedBatch

INDEXER = 2
"""Its place among the state groups."""
Several = Annotated[int, Meta(ge=2)]


class Qwen4ExpConfig(HybridConfig, frozen=True, kw_only=True):
    output_gate_type: Literal["silu", "sigmoid"] | None = None
    num_experts: Count = 512
    num_experts_per_tok: Count = 10
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    norm_topk_prob: bool = True
    hc_count: Several = 4
    hc_lowrank: Count = 320
    indexer_n_heads: Count
    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: Count
    indexer_budget: Count
    indexer_compress_ratio: Count
    ple_layer_ids: list[Count] | None = None  # They count from one.
    ple_embed_dim: Count | None = None
    ple_conv_kernel_size: Count = 4
    ngram_size: Several = 3
    heads_per_ngram: Count = 8
    ngram_vocab_size_base: Count = 20_000_000
    make_ngram_vocab_size_divisible_by: Count = 128
    eos_token_id: int | list[int] | None = None

    quant_methods: ClassVar[tuple[str, ...]] = ("fp8",)  # Only the table may be of that type.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok is above num_experts")
        if self.indexer_budget % self.indexer_compress_ratio:
            raise ValueError("indexer_budget is not a multiple of indexer_compress_ratio")
        if self.rotary_dim > self.indexer_head_dim:
            raise ValueError("indexer_head_dim is below the part of head_dim that RoPE turns")
        if self.ple_layer_ids:
            if max(self.ple_layer_ids) > self.num_hidden_layers:
                raise ValueError("ple_layer_ids goes beyond num_hidden_layers")
            if self.embed_dim % self.ngram_heads:
                raise ValueError("ple_embed_dim is not a multiple of the number of n-gram heads")
            if self.eos_token_id in (None, []):
                raise ValueError("n-gram embeddings need eos_token_id")

    @property
    def embed_dim(self) -> int:
        return self.ple_embed_dim or self.hidden_size

    @property
    def ngram_heads(self) -> int:
        return (self.ngram_size - 1) * self.heads_per_ngram

    @property
    def most_ranks(self) -> int:
        """The experts and the vocabulary are split. Every rank runs all of the rest."""
        return math.gcd(self.moe_intermediate_size, self.shared_expert_intermediate_size)

    def stream_norm(self, build: Builder, name: str) -> Norm:
        return build.norm(name, self.hidden_size, self.rms_norm_eps, plus=1, streams=self.hc_count)

    def build(self, builder: Builder) -> Network:
        return Decoder(self, builder)


class SparseAttention(GatedAttention):
    """Attends only to the positions that its indexer picks."""

    def __init__(self, config: Qwen4ExpConfig, build: Builder, layout: Layout, name: str) -> None:
        super().__init__(config, build, layout, name)
        name, dim, group = f"{name}.indexer", config.indexer_head_dim, config.indexer_compress_ratio
        q_norm, k_norm = (
            build.norm(f"{name}.{p}_layernorm", dim, config.rms_norm_eps, plus=1) for p in "qk"
        )
        width = (config.indexer_n_heads + 1) * dim
        self.index_qk = build.linear(
            config.hidden_size, {f"{name}.index_qk_proj": width}, exact=True
        )
        self.indexer = IndexerLayer(
            self.layer.index, layout.rope, (q_norm, k_norm), group, config.indexer_budget // group
        )

    def visible(self, x: Tensor, norm: Norm | None, state: Sequence[PagedBatch]) -> Tensor:
        return self.ops.pick_positions(self.index_qk(x, norm), self.indexer, state[INDEXER])


class HyperConnection:
    """Blends the streams into a block's input. If it `writes`, it gates the block's output too."""

    def __init__(self, config: Qwen4ExpConfig, build: Builder, name: str, writes: bool) -> None:
        self.ops, self.count, self.rank = build.ops, config.hc_count, config.hc_lowrank
        width = self.count * config.hidden_size
        parts = {f"{name}.input_mix_weight_down": self.rank}
        if writes:
            parts[f"{name}.block_inject_weight"] = self.count
        self.widths = self.rank, self.count if writes else 0
        self.norm = config.stream_norm(build, f"{name}.hc_norm")
        self.down = build.linear(width, parts)
        self.up = build.linear(self.rank, {f"{name}.input_mix_weight_up": width})

    def read(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        """The blend, and the gates for `add_to_streams`."""
        normed = self.ops.normalize(streams, self.norm)
        low, write_gates = self.down(normed).split_with_sizes(self.widths, 1)
        gates = self.up(self.ops.activate(low, "silu", 1 / self.count))
        return self.ops.blend_streams(normed, gates, self.count), write_gates


class NgramEmbedding:
    """Adds a value from the n-gram table to each stream, as far as its key matches that stream."""

    def __init__(self, config: Qwen4ExpConfig, build: Builder, layout: Layout, index: int) -> None:
        name, hidden, heads = f"model.layers.{index}.ple", config.hidden_size, config.ngram_heads
        # Every head of every such layer has a prime of its own.
        before = heads * sorted(set(config.ple_layer_ids or [])).index(index + 1)
        sizes = list(islice(primes_from(config.ngram_vocab_size_base), before, before + heads))
        rows = sum(sizes) + -sum(sizes) % config.make_ngram_vocab_size_divisible_by
        ends = config.eos_token_id
        end_of_text = ends[0] if isinstance(ends, list) else ends or 0

        self.ops, self.count = build.ops, config.hc_count
        owner, width = f"{name}.ple_embedding", config.embed_dim
        lookup = ngram_lookup(build, owner, config.ngram_size, sizes, end_of_text)
        self.table = build.table(f"{owner}.ngram_embedding", rows, width // heads, lookup)
        self.key = build.linear(width, {f"{name}.key_proj": self.count * hidden})
        self.value = build.linear(width, {f"{name}.value_proj": hidden})
        self.key_norm, self.query_norm, self.convolution_norm = (
            config.stream_norm(build, f"{name}.norm_{part}") for part in ("key", "query", "conv")
        )
        self.convolution = layout.convolution(
            f"{name}.conv1d", [self.count * hidden], config.ple_conv_kernel_size, config.ngram_size
        )

    def add_to(self, streams: Tensor, token_ids: Tensor, batch: PagedBatch) -> None:
        ops = self.ops
        rows = self.table.rows(token_ids).view(len(streams), -1)
        keys = ops.normalize(self.key(rows), self.key_norm)
        gates = ops.match_streams(ops.normalize(streams, self.query_norm), keys, self.count)
        values = (gates[:, :, None] * self.value(rows)[:, None]).flatten(1)
        streams += values
        streams += ops.convolve(
            ops.normalize(values, self.convolution_norm), self.convolution, batch
        )


class Layer:
    def __init__(self, config: Qwen4ExpConfig, build: Builder, layout: Layout, index: int) -> None:
        name, gate = f"model.layers.{index}", config.output_gate_type or "silu"
        self.ops = build.ops
        self.ngrams = None
        if index + 1 in (config.ple_layer_ids or []):
            self.ngrams = NgramEmbedding(config, build, layout, index)
        self.to_mixer = HyperConnection(config, build, f"{name}.attn_hyper_connection", writes=True)
        self.mixer = (
            SparseAttention(config, build, layout, f"{name}.self_attn")
            if config.attends[index]
            else DeltaNet(config, build, layout, f"{name}.linear_attn", gate)
        )
        self.to_mlp = HyperConnection(config, build, f"{name}.mlp_hyper_connection", writes=True)
        self.mlp = build.mixture(
            f"{name}.mlp",
            config.hidden_size,
            config.moe_intermediate_size,
            count=config.num_experts,
            top_k=config.num_experts_per_tok,
            renormalize=config.norm_topk_prob,
            shared_inner=config.shared_expert_intermediate_size,
        )

    def add_to(self, streams: Tensor, token_ids: Tensor, state: Sequence[PagedBatch]) -> None:
        if self.ngrams:
            self.ngrams.add_to(streams, token_ids, state[RECURRENT])
        x, gates = self.to_mixer.read(streams)
        self.ops.add_to_streams(streams, self.mixer.output(self.mixer.mix(x, None, state)), gates)
        x, gates = self.to_mlp.read(streams)
        self.ops.add_to_streams(streams, self.mlp(x), gates)


class Decoder:
    def __init__(self, config: Qwen4ExpConfig, build: Builder) -> None:
        layout = Layout(config, build, split=False)
        self.streams = config.hc_count
        self.embedding, self.head = build.embedding_and_head(config, config.hidden_size)
        self.layers = [Layer(config, build, layout, i) for i in range(config.num_hidden_layers)]
        self.to_head = HyperConnection(config, build, "model.hyper_connection_mixer", writes=False)
        keys = Block(
            (layout.attention_layers, BLOCK_TOKENS, config.indexer_head_dim), torch.float32
        )
        self.state_groups = [
            *layout.state_groups(),
            StateGroup("indexer", "attention", keys, shards=1),
        ]

    def forward(
        self, token_ids: Tensor, state: Sequence[PagedBatch], every_row: bool = True
    ) -> Tensor:
        streams = self.embedding.rows(token_ids).repeat(1, self.streams)
        for layer in self.layers:
            layer.add_to(streams, token_ids, state)
        return self.to_head.read(streams)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)

    def final_hidden(self, hidden: Tensor) -> Tensor:
        return hidden
