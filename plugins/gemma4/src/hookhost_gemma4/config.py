"""Gemma 4: per-layer embeddings, sliding and full attention, and upper layers that share KV."""

import math
from typing import Annotated, ClassVar, Literal, NamedTuple

from msgspec import Meta, Struct

from hookhost_gemma4.decoder import Decoder
from hookspecs import Count
from hookspecs.models import Builder, ModelConfig, Network, Positive, RopeParameters, layer_number
from hookspecs.ops import Norm

Kind = Literal["sliding_attention", "full_attention"]
Size = Annotated[int, Meta(ge=0)]
KINDS: tuple[Kind, Kind] = ("sliding_attention", "full_attention")
DEFAULT_ROPE: dict[Kind, RopeParameters] = {
    "sliding_attention": RopeParameters(),
    "full_attention": RopeParameters("proportional", rope_theta=1e6, partial_rotary_factor=0.25),
}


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

    normalizes_values: ClassVar[bool] = True
    has_layer_scalars: ClassVar[bool] = True
    takes_media: ClassVar[bool] = True
    sees_ahead: ClassVar[tuple[Kind, ...]] = ("sliding_attention",)
    """The layers in which an image's tokens may all see each other."""

    def __post_init__(self) -> None:
        kinds = self.kinds
        if len(kinds) != self.num_hidden_layers:
            raise ValueError("layer_types does not have num_hidden_layers entries")
        if set(kinds[: max(self.own_kv_layers, 0)]) != set(kinds):
            raise ValueError("num_kv_shared_layers leaves a type of layer with no KV to share")
        if set(kinds) - set(self.ropes):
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
    def ropes(self) -> dict[Kind, RopeParameters]:
        return self.rope_parameters or DEFAULT_ROPE

    @property
    def attention_scale(self) -> float:
        return 1.0

    @property
    def most_ranks(self) -> int:
        """The MLPs, experts and vocabulary are split. Every rank runs all of attention."""
        experts = self.moe_intermediate_size if self.enable_moe_block else None
        return math.gcd(self.intermediate_size, experts or 0)

    @property
    def capturable(self) -> bool:
        return True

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
        name = super().weight_name(stored) or ""
        shares = self.own_kv_layers <= layer_number(name) < self.num_hidden_layers
        unused = shares and (".self_attn.k_" in name or ".self_attn.v_" in name)
        return None if unused or not name else name

    def norm(self, build: Builder, name: str, width: int) -> Norm:
        return build.norm(name, width, self.rms_norm_eps)

    def build(self, builder: Builder) -> Network:
        return Decoder(self, builder)


class Gemma4UnifiedConfig(Gemma4Config, frozen=True, kw_only=True):
    """Its text model is Gemma 4's, without per-layer embeddings."""

    max_position_embeddings: Count = 262_144
    sliding_window: Count = 1024
    hidden_size_per_layer_input: Literal[0] = 0
