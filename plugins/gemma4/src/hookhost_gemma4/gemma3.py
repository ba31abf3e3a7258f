"""Gemma 3: Gemma 4's plain layers, with scaled scores and norms that are stored less one."""

from typing import ClassVar, Literal

from msgspec.structs import replace

from hookhost_gemma4.config import KINDS, Gemma4Config, Heads, Kind
from hookspecs import Count
from hookspecs.models import Builder, Positive, RopeParameters
from hookspecs.ops import Norm


class Gemma3Config(Gemma4Config, frozen=True, kw_only=True):
    """Released multimodal configs leave out every field that has its default."""

    vocab_size: Count = 262_208
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Count = 26
    num_attention_heads: Count = 8
    sliding_window: Count = 4096
    sliding_window_pattern: Count = 6
    query_pre_attn_scalar: Positive = 256.0
    rope_theta: Positive = 1e6
    rope_local_base_freq: Positive = 10_000.0
    rope_scaling: RopeParameters | None = None  # Of the full layers.
    hidden_size_per_layer_input: Literal[0] = 0
    use_bidirectional_attention: bool | None = None  # type: ignore[assignment]

    normalizes_values: ClassVar[bool] = False
    has_layer_scalars: ClassVar[bool] = False
    sees_ahead: ClassVar[tuple[Kind, ...]] = KINDS

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_bidirectional_attention:
            raise ValueError(
                "use_bidirectional_attention makes it an encoder, which cannot generate"
            )

    @property
    def kinds(self) -> list[Kind]:
        layers = range(1, self.num_hidden_layers + 1)
        return self.layer_types or [KINDS[n % self.sliding_window_pattern == 0] for n in layers]

    @property
    def ropes(self) -> dict[Kind, RopeParameters]:
        given, ropes = self.rope_parameters or {}, {}
        for kind, theta in zip(KINDS, (self.rope_local_base_freq, self.rope_theta), strict=True):
            rope = given.get(kind, RopeParameters())
            scaled = (kind == "full_attention" and self.rope_scaling) or rope
            ropes[kind] = replace(scaled, rope_theta=scaled.rope_theta or rope.rope_theta or theta)
        return ropes

    @property
    def attention_scale(self) -> float:
        return float(self.query_pre_attn_scalar**-0.5)

    def heads(self, layer: int) -> Heads:
        return Heads(self.num_key_value_heads, self.head_dim)

    def norm(self, build: Builder, name: str, width: int) -> Norm:
        return build.norm(name, width, self.rms_norm_eps, plus=1)
