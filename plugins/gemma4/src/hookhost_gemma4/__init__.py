"""Gemma 3 and Gemma 4. Their modules import torch, so only a worker imports them."""

from collections.abc import Mapping
from typing import Any

from hookspecs import Plugin, hookimpl
from hookspecs.models import ModelConfig


class Gemma4(Plugin):
    """Run the text models of Gemma 3 and Gemma 4."""

    requires_api = (1, 1)

    @hookimpl
    def host_model_family(self, raw_config: Mapping[str, Any]) -> ModelConfig | None:
        from hookhost_gemma4.config import Gemma4Config, Gemma4UnifiedConfig
        from hookhost_gemma4.gemma3 import Gemma3Config

        families: dict[str, type[ModelConfig]] = {
            "gemma3": Gemma3Config,
            "gemma4": Gemma4Config,
            "gemma4_unified": Gemma4UnifiedConfig,
        }
        family = families.get(str(raw_config["model_type"]).removesuffix("_text"))
        return family.parse(raw_config) if family else None
