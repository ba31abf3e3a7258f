"""Phi-3 and Phi-4: Llama with fused projections, and perhaps partial RoPE or LongRoPE."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from hookspecs import Count
from hookspecs.llama import LlamaConfig
from hookspecs.models import Builder, FeedForward, Share


class Phi3Config(LlamaConfig, frozen=True, kw_only=True):
    max_position_embeddings: Count = 4096
    rms_norm_eps: float = 1e-5
    partial_rotary_factor: Share = 1.0
    sliding_window: Count | None = None

    @classmethod
    def parse(cls, raw_config: Mapping[str, Any]) -> Self:
        """The first releases call LongRoPE su or yarn. No projection has a bias."""
        raw = {"original_max_position_embeddings": 4096, **raw_config}
        old = raw.get("rope_scaling")
        if isinstance(old, Mapping) and old.get("rope_type", old.get("type")) in ("su", "yarn"):
            raw["rope_scaling"] = {**old, "rope_type": "longrope", "type": None}
        return super().parse(raw | {"attention_bias": False, "mlp_bias": False})

    @property
    def rotary_dim(self) -> int:
        return int(self.head_size * (self.rope.partial_rotary_factor or self.partial_rotary_factor))

    def window(self, layer: int) -> int | None:
        return self.sliding_window

    def qkv_parts(self, name: str) -> dict[str, int | Sequence[int]]:
        heads = self.num_attention_heads, self.kv_heads, self.kv_heads
        return {f"{name}.qkv_proj": [count * self.head_size for count in heads]}

    def mlp(self, build: Builder, name: str, layer: int) -> FeedForward:
        mlp, shape = super().mlp(build, name, layer), (2 * self.intermediate_size, self.hidden_size)
        into = [f"{name}.gate_proj.weight", f"{name}.up_proj.weight"]
        build.unpack(f"{name}.gate_up_proj.weight", shape, into, lambda rows: rows.chunk(2))
        return mlp
