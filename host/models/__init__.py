"""The model families, by the `model_type` in their config.json."""

from collections.abc import Mapping
from typing import Any

from hookspecs import ConfigError, RequestError
from host.models.llama import LlamaConfig
from host.models.mistral import MistralConfig
from host.models.model import ModelConfig
from host.models.qwen2 import Qwen2Config
from host.models.qwen3 import Qwen3Config
from host.validation import convert

FAMILIES: dict[str, type[ModelConfig]] = {
    "llama": LlamaConfig,
    "mistral": MistralConfig,
    "qwen2": Qwen2Config,
    "qwen3": Qwen3Config,
}


def parse_config(raw: Mapping[str, Any]) -> ModelConfig:
    """Read a config.json. transformers could, but importing its configs takes seconds."""
    family = str(raw.get("model_type"))
    if family not in FAMILIES:
        raise ConfigError(
            f"model type {family!r} is not supported; these are: {', '.join(FAMILIES)}"
        )
    if raw.get("quantization_config"):
        raise ConfigError("the checkpoint is quantized; use one with 16-bit or float32 weights")
    try:
        return convert(raw, FAMILIES[family])
    except RequestError as error:
        raise ConfigError(f"config.json: {error}") from None
