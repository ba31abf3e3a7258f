"""What a model's folder and its config.json hold."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any


def quant_method(config: Mapping[str, Any]) -> str | None:
    """How a config.json says that its weights are quantized, if it does."""
    for section in config, config.get("text_config"):
        if isinstance(section, Mapping) and (found := section.get("quantization_config")):
            method = found.get("quant_method") if isinstance(found, Mapping) else None
            return str(method or "quantization_config")
    return None


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    if isinstance(text := config.get("text_config"), Mapping):
        plain["text_config"] = without_quantization(text)
    return plain


def has_tokenizer(folder: Path) -> bool:
    names = "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"
    return any((folder / name).is_file() for name in names)
