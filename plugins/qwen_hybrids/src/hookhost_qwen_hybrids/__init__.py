"""Qwen's recurrent hybrids. Their modules import torch, so only a worker imports them."""

from collections.abc import Mapping
from typing import Any

from hookspecs import Plugin, hookimpl
from hookspecs.models import ModelConfig


class QwenHybrids(Plugin):
    """Run the text models of Qwen3-Next, Qwen3.5, Qwen3.5-MoE and Qwen4-Exp."""

    requires_api = (1, 1)

    @hookimpl
    def host_model_family(self, raw_config: Mapping[str, Any]) -> ModelConfig | None:
        from hookhost_qwen_hybrids.qwen3_5 import Qwen35Config
        from hookhost_qwen_hybrids.qwen3_5_moe import Qwen3NextConfig, Qwen35MoeConfig
        from hookhost_qwen_hybrids.qwen4_exp import Qwen4ExpConfig

        match raw_config["model_type"]:
            case "qwen3_5" | "qwen3_5_text":
                return Qwen35Config.parse(raw_config)
            case "qwen3_5_moe" | "qwen3_5_moe_text":
                return Qwen35MoeConfig.parse(raw_config)
            case "qwen3_next":
                return Qwen3NextConfig.parse(raw_config)
            case "qwen4_exp" | "qwen4_exp_text":
                return Qwen4ExpConfig.parse(raw_config)
        return None
