"""Gemma 4's layers, of which Gemma 3 has some."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hookspecs.models import Builder, StateGroup
from hookspecs.ops import AttentionLayer, Norm, PagedBatch

if TYPE_CHECKING:
    from hookhost_gemma4.config import Gemma4Config


class Attention:
    def __init__(self, config: Gemma4Config, build: Builder, index: int, rope: Tensor) -> None:
        name, kind = f"model.layers.{index}.self_attn", config.kinds[index]
        heads, (kv_heads, dim) = config.num_attention_heads, config.heads(index)
        eps, bias = config.rms_norm_eps, config.attention_bias
        shared, slides = index >= config.own_kv_layers, kind == "sliding_attention"
        keys_are_values = config.attention_k_eq_v and not slides and not shared
        parts = "q" if shared else "qk" if keys_are_values else "qkv"
        widths = {f"{name}.{p}_proj": (heads if p == "q" else kv_heads) * dim for p in parts}
        q_norm = config.norm(build, f"{name}.q_norm", dim)
        v_norm = Norm(torch.ones(dim, device=build.ops.device), eps)

        self.ops = build.ops
        self.keys_at = heads * dim if keys_are_values else None
        self.input = build.linear(config.hidden_size, widths, bias=bias)
        self.layer = AttentionLayer(
            # A layer that shares KV reads that of the last of its kind to have its own.
            config.kinds[: min(index + 1, config.own_kv_layers)].count(kind) - 1,
            heads,
            dim,
            rope,
            config.sliding_window if slides else None,
            (q_norm, q_norm if shared else config.norm(build, f"{name}.k_norm", dim)),
            v_norm if config.normalizes_values else None,
            scale=config.attention_scale,
            shared=shared,
        )
        self.output = build.linear(heads * dim, {f"{name}.o_proj": config.hidden_size}, bias=bias)

    def __call__(self, x: Tensor, norm: Norm, batch: PagedBatch) -> Tensor:
        qkv = self.input(x, norm)
        if self.keys_at:
            qkv = torch.cat([qkv, qkv[:, self.keys_at :]], dim=1)
        return self.output(self.ops.attention(qkv, self.layer, batch))


class Mixture:
    """Experts that work beside a layer's MLP."""

    def __init__(self, config: Gemma4Config, build: Builder, name: str) -> None:
        hidden, eps = config.hidden_size, config.rms_norm_eps
        count, inner = config.num_experts, config.moe_intermediate_size
        assert count and inner and config.top_k_experts
        self.ops, self.top_k, self.scale = build.ops, config.top_k_experts, hidden**-0.5
        self.router_norm = Norm(build.tensor(f"{name}.router.scale", hidden), eps)
        self.router = build.linear(hidden, {f"{name}.router.proj": count}, exact=True)
        self.expert_scales = build.tensor(f"{name}.router.per_expert_scale", count)
        self.experts = build.experts(f"{name}.experts", count, hidden, inner, "gelu")
        self.before = build.norm(f"{name}.pre_feedforward_layernorm_2", hidden, eps)
        self.after_mlp = build.norm(f"{name}.post_feedforward_layernorm_1", hidden, eps)
        self.after = build.norm(f"{name}.post_feedforward_layernorm_2", hidden, eps)

    def __call__(self, hidden: Tensor, from_mlp: Tensor) -> Tensor:
        ops = self.ops
        routes = ops.route(self.router(hidden, self.router_norm) * self.scale, self.top_k, True)
        routes.weights.mul_(self.expert_scales[routes.ids])
        routed = self.experts(ops.normalize(hidden, self.before), routes)
        return ops.normalize(from_mlp, self.after_mlp) + ops.normalize(routed, self.after)


class LayerInput:
    """Lets a layer's slice of the per-layer embedding into the hidden state."""

    def __init__(self, config: Gemma4Config, build: Builder, name: str) -> None:
        hidden, width = config.hidden_size, config.hidden_size_per_layer_input
        self.ops = build.ops
        self.gate = build.linear(hidden, {f"{name}.per_layer_input_gate": width})
        self.projection = build.linear(width, {f"{name}.per_layer_projection": hidden})
        self.norm = build.norm(f"{name}.post_per_layer_input_norm", hidden, config.rms_norm_eps)

    def __call__(self, hidden: Tensor, embedded: Tensor) -> Tensor:
        """It still needs `norm`."""
        return self.projection(self.ops.activate(self.gate(hidden), "gelu", times=embedded))


class Layer:
    def __init__(self, config: Gemma4Config, build: Builder, index: int, rope: Tensor) -> None:
        name, hidden = f"model.layers.{index}", config.hidden_size
        wide = config.use_double_wide_mlp and index >= config.own_kv_layers
        self.ops = build.ops
        self.kind = config.kinds[index]
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            config.norm(build, f"{name}.{place}_layernorm", hidden)
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        self.attention = Attention(config, build, index, rope)
        self.mlp = build.mlp(f"{name}.mlp", hidden, config.intermediate_size * (1 + wide), "gelu")
        self.mixture = Mixture(config, build, name) if config.enable_moe_block else None
        self.input = LayerInput(config, build, name) if config.hidden_size_per_layer_input else None
        self.scalar = build.tensor(f"{name}.layer_scalar", 1) if config.has_layer_scalars else None

    def update(self, hidden: Tensor, embedded: Tensor | None, batch: PagedBatch) -> None:
        add = self.ops.add_normalized
        add(hidden, self.attention(hidden, self.before_attention, batch), self.after_attention)
        out = self.mlp(hidden, self.before_mlp)
        out = self.mixture(hidden, out) if self.mixture else out
        if self.input is None or embedded is None:
            add(hidden, out, self.after_mlp, self.scalar)
        else:
            add(hidden, out, self.after_mlp)
            add(hidden, self.input(hidden, embedded), self.input.norm, self.scalar)


class PerLayerEmbedding:
    """A token's row of the table, mixed with a projection of its usual embedding."""

    def __init__(self, config: Gemma4Config, build: Builder) -> None:
        hidden, width = config.hidden_size, config.hidden_size_per_layer_input
        row = config.num_hidden_layers * width
        self.ops, self.hidden, self.width = build.ops, hidden, width
        tokens = config.vocab_size_per_layer_input
        self.table = build.table("model.embed_tokens_per_layer", tokens, row)
        self.projection = build.linear(hidden, {"model.per_layer_model_projection": row})
        self.norm = build.norm("model.per_layer_projection_norm", width, config.rms_norm_eps)

    def __call__(self, token_ids: Tensor, embedded: Tensor) -> Tensor:
        """[tokens, layers, width]"""
        mixed = self.ops.normalize(self.projection(embedded).mul_(self.hidden**-0.5), self.norm)
        mixed += self.table.rows(token_ids).mul_(self.width**0.5)
        return mixed.mul_(0.5**0.5).view(len(mixed), -1, self.width)


def _last_tokens(batch: PagedBatch) -> PagedBatch:
    _, rows, start, first_block = batch.chunks.unbind(1)
    row = torch.arange(len(rows), dtype=rows.dtype, device=rows.device)
    chunks = torch.stack([row, torch.ones_like(row), start + rows - 1, first_block], dim=1)
    return PagedBatch(batch.cache, chunks, batch.block_ids)


class Decoder:
    def __init__(self, config: Gemma4Config, build: Builder) -> None:
        kinds, ropes = config.kinds, {}
        self.state_groups = []
        for kind in dict.fromkeys(kinds):  # Their heads differ, so each kind has its own blocks.
            heads = config.heads(kinds.index(kind))
            ropes[kind] = build.rope(config.ropes[kind], 10_000.0, heads.dim)
            layers = kinds[: config.own_kv_layers].count(kind)
            block = build.ops.kv_block(layers, *heads, build.dtype)
            window = config.sliding_window if kind == "sliding_attention" else None
            self.state_groups.append(StateGroup(kind, "attention", block, window, shards=1))

        self.ops, self.config = build.ops, config
        self.embedding, self.head = build.embedding_and_head(config, config.hidden_size)
        self.per_layer = None
        if config.hidden_size_per_layer_input:
            self.per_layer = PerLayerEmbedding(config, build)
        self.layers = [Layer(config, build, i, ropes[kind]) for i, kind in enumerate(kinds)]
        self.norm = config.norm(build, "model.norm", config.hidden_size)

    def forward(
        self, token_ids: Tensor, state: Sequence[PagedBatch], every_row: bool = True
    ) -> Tensor:
        hidden = self.embedding.rows(token_ids).mul_(self.config.hidden_size**0.5)
        hidden = state[0].with_media(hidden)
        inputs = self.per_layer(token_ids, hidden) if self.per_layer else None
        own, layers = self.config.own_kv_layers, range(len(self.layers))
        if every_row or len(token_ids) == len(state[0].chunks):
            self._update(hidden, inputs, state, layers)
            return hidden
        # The layers that share KV write no state, so they may skip the rows that nobody reads.
        self._update(hidden, inputs, state, layers[:own])
        rows = state[0].chunks[:, :2].sum(1) - 1
        last = hidden[rows]
        state = [_last_tokens(batch) for batch in state]
        self._update(last, None if inputs is None else inputs[rows], state, layers[own:])
        return hidden.index_copy_(0, rows, last)

    def _update(
        self, hidden: Tensor, inputs: Tensor | None, state: Sequence[PagedBatch], layers: range
    ) -> None:
        batches = {group.name: batch for group, batch in zip(self.state_groups, state, strict=True)}
        for kind in batches.keys() - self.config.sees_ahead:
            batches[kind] = replace(batches[kind], ahead=None)
        slices = () if inputs is None else inputs.unbind(1)
        for index in layers:
            layer = self.layers[index]
            layer.update(hidden, slices[index] if slices else None, batches[layer.kind])

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self.head(hidden, self.norm), self.config.final_logit_softcapping
        return self.ops.activate(logits, "tanh", 1 / cap).mul_(cap) if cap else logits

    def final_hidden(self, hidden: Tensor) -> Tensor:
        return self.ops.normalize(hidden, self.norm)
