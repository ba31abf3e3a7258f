"""The layers that families are built from, and the host's own families, by `model_type`."""

from collections.abc import Mapping
from typing import Any

from hookspecs.llama import LlamaConfig
from hookspecs.models import ModelConfig
from host.models.mistral import MistralConfig
from host.models.qwen2 import Qwen2Config
from host.models.qwen3 import Qwen3Config
from host.models.qwen3_moe import Qwen3MoeConfig

FAMILIES: dict[str, type[ModelConfig]] = {
    "llama": LlamaConfig,
    "mistral": MistralConfig,
    "qwen2": Qwen2Config,
    "qwen3": Qwen3Config,
    "qwen3_moe": Qwen3MoeConfig,
}


def own_family(raw: Mapping[str, Any]) -> ModelConfig | None:
    family = FAMILIES.get(str(raw["model_type"]).removesuffix("_text"))
    return family.parse(raw) if family else None
