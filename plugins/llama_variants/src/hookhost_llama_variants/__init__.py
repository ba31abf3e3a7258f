"""Families that vary Llama's decoder. Their modules import torch, so only a worker imports them."""

from collections.abc import Mapping
from typing import Any

from hookspecs import Plugin, hookimpl
from hookspecs.models import ModelConfig


class LlamaVariants(Plugin):
    """Run GLM-4.5, gpt-oss, LFM2, Phi-3 and Phi-4, and the text of Mistral 3 and Qwen3-VL."""

    requires_api = (1, 1)

    @hookimpl
    def host_model_family(self, raw_config: Mapping[str, Any]) -> ModelConfig | None:
        from hookhost_llama_variants import glm4_moe, gpt_oss, lfm2, mistral3, phi3, qwen3_vl

        families: dict[str, type[ModelConfig]] = {
            "glm4_moe": glm4_moe.Glm4MoeConfig,
            "gpt_oss": gpt_oss.GptOssConfig,
            "lfm2": lfm2.Lfm2Config,
            "ministral3": mistral3.Mistral3Config,
            "mistral3": mistral3.Mistral3Config,
            "phi3": phi3.Phi3Config,
            "qwen3_vl": qwen3_vl.Qwen3VlConfig,
        }
        family = families.get(str(raw_config["model_type"]).removesuffix("_text"))
        return family.parse(raw_config) if family else None
