"""The Gemma 4 family. Its modules import torch, so only a worker imports them."""

from collections.abc import Mapping
from typing import Any

from hookspecs import Plugin, hookimpl
from hookspecs.models import ModelConfig


class Gemma4(Plugin):
    """Run the text model of Gemma 4."""

    requires_api = (1, 1)

    @hookimpl
    def host_model_family(self, raw_config: Mapping[str, Any]) -> ModelConfig | None:
        from hookhost_gemma4.config import Gemma4Config

        ours = raw_config["model_type"] in ("gemma4", "gemma4_text")
        return Gemma4Config.parse(raw_config) if ours else None
