"""Qwen2: Llama with biases on Q, K and V, and an optional sliding window in the upper layers."""

from hookspecs import Count
from hookspecs.llama import WindowedConfig


class Qwen2Config(WindowedConfig, frozen=True, kw_only=True):
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32_768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28

    @property
    def qkv_bias(self) -> bool:
        return True

    def window(self, layer: int) -> int | None:
        if self.layer_types:
            slides = self.layer_types[layer] == "sliding_attention"
        else:
            slides = layer >= self.max_window_layers
        return self.sliding_window if self.use_sliding_window and slides else None
