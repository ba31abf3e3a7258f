"""Runs transformers' own code for an attention-only architecture that has no native family.

Its matmuls and attention go through the host's kernels.
"""

from collections.abc import Mapping
from typing import Any

from hookspecs import ConfigError, Plugin, WorkerContext, hookimpl
from hookspecs.models import ModelConfig


class TransformersFallback(Plugin):
    """Run any other attention-only architecture through transformers."""

    requires_api = (1, 1)

    @hookimpl
    def host_model_family(
        self, worker: WorkerContext, raw_config: Mapping[str, Any]
    ) -> ModelConfig:
        from hookhost_transformers_fallback.config import fallback_config  # It takes seconds.

        config = fallback_config(raw_config)
        # Its rounding would hide the errors that the start-up check looks for.
        if worker.config.quantization:
            name = raw_config["model_type"]
            raise ConfigError(f"{name} runs through the fallback, which has no --quantization")
        return config
