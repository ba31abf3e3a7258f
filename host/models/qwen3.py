"""Qwen3: Qwen2 with a norm on each query and key head, in place of the biases."""

from typing import ClassVar

from hookspecs import Count
from host.models.qwen2 import Qwen2Config


class Qwen3Config(Qwen2Config, frozen=True, kw_only=True):
    head_dim: Count | None = 128

    qk_norm: ClassVar[bool] = True

    @property
    def qkv_bias(self) -> bool:
        return self.attention_bias
