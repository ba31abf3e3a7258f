"""Mistral: Llama with a sliding window in every layer."""

from hookspecs import Count
from host.models.llama import LlamaConfig


class MistralConfig(LlamaConfig, frozen=True, kw_only=True):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131_072
    sliding_window: Count | None = 4096

    def window(self, layer: int) -> int | None:
        return self.sliding_window
