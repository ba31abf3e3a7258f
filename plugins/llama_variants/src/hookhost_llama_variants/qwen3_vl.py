"""The text model of Qwen3-VL. Its RoPE has three positions for a token, which in text are equal."""

from hookspecs import Count
from hookspecs.llama import LlamaConfig
from hookspecs.models import Positive


class Qwen3VlConfig(LlamaConfig, frozen=True, kw_only=True):
    max_position_embeddings: Count = 128_000
    num_key_value_heads: Count | None = 32
    head_dim: Count | None = 128
    rope_theta: Positive = 500_000.0

    @property
    def qk_norm(self) -> bool:
        return True
