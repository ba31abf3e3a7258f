"""The model families, by the `model_type` in their config.json."""

from collections.abc import Mapping
from typing import Any

from hookspecs import ConfigError, RequestError
from host.common.validation import convert
from host.models.gemma4 import Gemma4Config
from host.models.llama import LlamaConfig
from host.models.mistral import MistralConfig
from host.models.model import ModelConfig
from host.models.qwen2 import Qwen2Config
from host.models.qwen3 import Qwen3Config
from host.models.qwen3_5 import Qwen35Config
from host.models.qwen3_moe import Qwen3MoeConfig
from host.models.qwen4_exp import Qwen4ExpConfig

FAMILIES: dict[str, type[ModelConfig]] = {
    "llama": LlamaConfig,
    "mistral": MistralConfig,
    "qwen2": Qwen2Config,
    "qwen3": Qwen3Config,
    "qwen3_moe": Qwen3MoeConfig,
    "qwen3_5": Qwen35Config,
    "gemma4": Gemma4Config,
    "qwen4_exp": Qwen4ExpConfig,
}


def parse_config(raw: Mapping[str, Any]) -> ModelConfig:
    """Read a config.json. Only the fallback has transformers do so, which takes seconds."""
    if not raw.get("model_type"):
        raise ConfigError("config.json: model_type: this field is required")
    family = FAMILIES.get(str(raw["model_type"]).removesuffix("_text"))
    if family and isinstance(text := raw.get("text_config"), Mapping):  # It is multimodal.
        outer = ("tie_word_embeddings", "quantization_config")
        raw = {**text, **{key: raw[key] for key in outer if raw.get(key)}}
    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, Mapping) else None
        if not (method == "fp8" and family and family.fp8_table):
            raise ConfigError(
                f"the checkpoint is quantized ({method or 'quantization_config'}); "
                "use one with 16-bit or float32 weights"
            )
    if family is None:
        from host.models.fallback import fallback_config

        return fallback_config(raw)
    try:
        return convert(raw, family)
    except RequestError as error:
        raise ConfigError(f"config.json: {error}") from None
