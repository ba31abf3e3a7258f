"""Qwen3: Qwen2 with a norm on each query and key head, in place of the biases."""

from hookspecs import Count
from host.models.qwen2 import Qwen2Config


class Qwen3Config(Qwen2Config, frozen=True, kw_only=True):
    head_dim: Count | None = 128

    @property
    def qk_norm(self) -> bool:
        return True

    @property
    def qkv_bias(self) -> bool:
        return self.attention_bias
