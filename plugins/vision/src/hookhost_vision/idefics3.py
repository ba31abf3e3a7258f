"""The language model of Idefics3 and SmolVLM, which is Llama under other names."""

from collections.abc import Mapping
from typing import Any

from hookspecs import Count
from hookspecs.llama import LlamaConfig
from hookspecs.models import ModelConfig


class Idefics3Config(LlamaConfig, frozen=True, kw_only=True):
    """Released configs leave out fields that have Llama's defaults."""

    vocab_size: Count = 32_000
    hidden_size: Count = 4096
    intermediate_size: Count = 11_008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32

    def weight_name(self, stored: str) -> str | None:
        if stored.startswith(("model.vision_model.", "model.connector.")):
            return None
        return super().weight_name(stored.replace("model.text_model.", "model.", 1))


def text_family(raw: Mapping[str, Any]) -> ModelConfig | None:
    if raw["model_type"] not in ("idefics3", "smolvlm"):
        return None
    is_llama = (raw.get("text_config") or {}).get("model_type", "llama") == "llama"
    return Idefics3Config.parse(raw) if is_llama else None
