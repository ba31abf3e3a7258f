"""Mistral: Llama with a sliding window in every layer, or in those that it lists."""

from hookspecs import Count
from hookspecs.llama import WindowedConfig


class MistralConfig(WindowedConfig, frozen=True, kw_only=True):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131_072
    sliding_window: Count | None = 4096

    def window(self, layer: int) -> int | None:
        slides = not self.layer_types or self.layer_types[layer] == "sliding_attention"
        return self.sliding_window if slides else None
