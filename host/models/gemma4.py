"""Gemma 4: per-layer embeddings, sliding and full attention, and upper layers that share KV."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import torch
from msgspec import Meta, Struct
from torch import Tensor

from hookspecs import Count
from host.models.mlp import Mlp, build_experts
from host.models.model import Builder, Model, ModelConfig, StateGroup, text_name
from host.models.rope import Positive, RopeParameters, rope_table
from host.models.table import Table
from host.ops.interface import AttentionLayer, Norm, PagedBatch

Kind = Literal["sliding_attention", "full_attention"]
Size = Annotated[int, Meta(ge=0)]
KINDS: tuple[Kind, Kind] = ("sliding_attention", "full_attention")
DEFAULT_ROPE: dict[Kind, RopeParameters] = {
    "sliding_attention": RopeParameters(),
    "full_attention": RopeParameters("proportional", rope_theta=1e6, partial_rotary_factor=0.25),
}
KV_WEIGHT = re.compile(r"model\.layers\.(\d+)\.self_attn\.[kv]_")


class Overrides(Struct, frozen=True, forbid_unknown_fields=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Heads(NamedTuple):
    kv_heads: int
    dim: int


class Gemma4Config(ModelConfig, frozen=True, kw_only=True):
    max_position_embeddings: Count = 131_072
    tie_word_embeddings: bool = True
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count = 4
    head_dim: Count = 256
    per_layer_config: dict[str, Overrides] | None = None
    global_head_dim: Count = 512  # These two are the older form of per_layer_config.
    num_global_key_value_heads: Count | None = None
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    attention_k_eq_v: bool = False
    use_bidirectional_attention: Literal["vision"] | None = None
    layer_types: list[Kind] | None = None
    sliding_window: Count = 512
    rope_parameters: dict[Kind, RopeParameters] | None = None
    num_kv_shared_layers: Size = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Size = 262_144
    hidden_size_per_layer_input: Size = 256
    final_logit_softcapping: Positive | None = None
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None

    def __post_init__(self) -> None:
        kinds = self.kinds
        if len(kinds) != self.num_hidden_layers:
            raise ValueError("layer_types does not have num_hidden_layers entries")
        if set(kinds[: max(self.own_kv_layers, 0)]) != set(kinds):
            raise ValueError("num_kv_shared_layers leaves a type of layer with no KV to share")
        if set(kinds) - set(self.rope_parameters or DEFAULT_ROPE):
            raise ValueError("rope_parameters lacks one of layer_types")
        for layer, kind in enumerate(kinds):
            heads = self.heads(layer)
            if heads != self.heads(kinds.index(kind)):
                raise ValueError(f"per_layer_config gives the {kind} layers different heads")
            if self.num_attention_heads % heads.kv_heads or heads.dim % 2:
                raise ValueError(f"num_key_value_heads or head_dim does not fit layer {layer}")
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input is below vocab_size")
        if self.enable_moe_block and not (
            self.moe_intermediate_size and 0 < (self.top_k_experts or 0) <= (self.num_experts or 0)
        ):
            raise ValueError(
                "enable_moe_block needs moe_intermediate_size, and top_k_experts within num_experts"
            )

    @property
    def kinds(self) -> list[Kind]:
        """Each layer's. The last one is always full."""
        usual = [KINDS[layer % 6 == 5] for layer in range(self.num_hidden_layers)]
        return [*(self.layer_types or usual)[:-1], "full_attention"]

    @property
    def own_kv_layers(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    def heads(self, layer: int) -> Heads:
        own = Overrides()
        if self.per_layer_config is not None:
            own = {int(key): value for key, value in self.per_layer_config.items()}.get(layer, own)
        elif self.kinds[layer] == "full_attention":
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = Overrides(self.global_head_dim, kv_heads)
        return Heads(
            own.num_key_value_heads or self.num_key_value_heads, own.head_dim or self.head_dim
        )

    def weight_name(self, stored: str) -> str | None:
        # Released checkpoints hold key and value weights for the layers that share another's.
        name = text_name(stored)
        match = KV_WEIGHT.match(name or "")
        unused = match and self.own_kv_layers <= int(match[1]) < self.num_hidden_layers
        return None if unused else name

    def build(self, builder: Builder) -> Model:
        return Decoder(self, builder)


class Attention:
    def __init__(self, config: Gemma4Config, build: Builder, index: int, rope: Tensor) -> None:
        name, kind = f"model.layers.{index}.self_attn", config.kinds[index]
        heads, (kv_heads, dim) = config.num_attention_heads, config.heads(index)
        eps, bias = config.rms_norm_eps, config.attention_bias
        shared, slides = index >= config.own_kv_layers, kind == "sliding_attention"
        keys_are_values = config.attention_k_eq_v and not slides and not shared
        parts = "q" if shared else "qk" if keys_are_values else "qkv"
        widths = {f"{name}.{p}_proj": (heads if p == "q" else kv_heads) * dim for p in parts}
        q_norm = build.norm(f"{name}.q_norm", dim, eps)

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
            (q_norm, q_norm if shared else build.norm(f"{name}.k_norm", dim, eps)),
            Norm(torch.ones(dim), eps),
            scale=1.0,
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
        self.router = build.linear(hidden, {f"{name}.router.proj": count})
        self.expert_scales = build.tensor(f"{name}.router.per_expert_scale", count)
        self.experts = build_experts(build, f"{name}.experts", count, hidden, inner, "gelu")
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
        gated = self.ops.activate(self.gate(hidden), "gelu", times=embedded)
        return self.ops.normalize(self.projection(gated), self.norm)


class Layer:
    def __init__(self, config: Gemma4Config, build: Builder, index: int, rope: Tensor) -> None:
        name, hidden = f"model.layers.{index}", config.hidden_size
        wide = config.use_double_wide_mlp and index >= config.own_kv_layers
        self.ops = build.ops
        self.kind = config.kinds[index]
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            build.norm(f"{name}.{place}_layernorm", hidden, config.rms_norm_eps)
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        self.attention = Attention(config, build, index, rope)
        self.mlp = Mlp(build, f"{name}.mlp", hidden, config.intermediate_size * (1 + wide), "gelu")
        self.mixture = Mixture(config, build, name) if config.enable_moe_block else None
        self.input = LayerInput(config, build, name) if config.hidden_size_per_layer_input else None
        self.scalar = build.tensor(f"{name}.layer_scalar", 1)

    def update(self, hidden: Tensor, embedded: Tensor | None, batch: PagedBatch) -> None:
        normalize = self.ops.normalize
        hidden += normalize(
            self.attention(hidden, self.before_attention, batch), self.after_attention
        )
        out = self.mlp(hidden, self.before_mlp)
        hidden += normalize(self.mixture(hidden, out) if self.mixture else out, self.after_mlp)
        if self.input and embedded is not None:
            hidden += self.input(hidden, embedded)
        hidden *= self.scalar


class PerLayerEmbedding:
    """A token's row of the table, mixed with a projection of its usual embedding."""

    def __init__(self, config: Gemma4Config, build: Builder) -> None:
        hidden, width = config.hidden_size, config.hidden_size_per_layer_input
        row = config.num_hidden_layers * width
        self.ops, self.hidden, self.width = build.ops, hidden, width
        tokens = config.vocab_size_per_layer_input
        self.table = Table(build, "model.embed_tokens_per_layer", tokens, row)
        self.projection = build.linear(hidden, {"model.per_layer_model_projection": row})
        self.norm = build.norm("model.per_layer_projection_norm", width, config.rms_norm_eps)

    def __call__(self, token_ids: Tensor, embedded: Tensor) -> Sequence[Tensor]:
        """A slice for each layer."""
        mixed = self.ops.normalize(self.projection(embedded).mul_(self.hidden**-0.5), self.norm)
        mixed += self.table.rows(token_ids).mul_(self.width**0.5)
        return mixed.mul_(0.5**0.5).split_with_sizes(
            [self.width] * (mixed.shape[1] // self.width), 1
        )


class Decoder:
    def __init__(self, config: Gemma4Config, build: Builder) -> None:
        kinds, ropes = config.kinds, {}
        self.state_groups = []
        for kind in dict.fromkeys(kinds):  # Their heads differ, so each kind has its own blocks.
            heads = config.heads(kinds.index(kind))
            parameters = (config.rope_parameters or DEFAULT_ROPE)[kind]
            ropes[kind] = rope_table(parameters, 10_000.0, heads.dim, build.max_positions)
            layers = kinds[: config.own_kv_layers].count(kind)
            block = build.ops.kv_block(layers, *heads, build.dtype)
            self.state_groups.append(StateGroup(kind, "attention", block))

        self.ops, self.config = build.ops, config
        self.embedding, self.head = build.embedding_and_head(config, config.hidden_size)
        self.per_layer = None
        if config.hidden_size_per_layer_input:
            self.per_layer = PerLayerEmbedding(config, build)
        self.layers = [Layer(config, build, i, ropes[kind]) for i, kind in enumerate(kinds)]
        self.norm = build.norm("model.norm", config.hidden_size, config.rms_norm_eps)

    def forward(self, token_ids: Tensor, state: Sequence[PagedBatch]) -> Tensor:
        batches = {group.name: batch for group, batch in zip(self.state_groups, state, strict=True)}
        hidden = self.embedding.rows(token_ids).mul_(self.config.hidden_size**0.5)
        inputs = self.per_layer(token_ids, hidden) if self.per_layer else None
        for index, layer in enumerate(self.layers):
            layer.update(hidden, inputs[index] if inputs else None, batches[layer.kind])
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self.head(hidden, self.norm), self.config.final_logit_softcapping
        return self.ops.activate(logits, "tanh", 1 / cap).mul_(cap) if cap else logits
