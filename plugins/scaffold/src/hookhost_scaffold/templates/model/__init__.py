"""A hookhost plugin that adds a model family."""

from collections.abc import Mapping
from typing import Any

from hookspecs import Plugin, hookimpl
from hookspecs.models import ModelConfig

# For your own family, edit network.py, and change this name here, in the tests, and in the claim in
# pyproject.toml. A changed claim takes effect after `pip install -e .`.
MODEL_TYPE = "granite"


class Family(Plugin):
    """Run a model family on the host's kernels."""

    requires_api = (1, 1)

    @hookimpl
    def host_model_family(self, raw_config: Mapping[str, Any]) -> ModelConfig | None:
        if raw_config["model_type"] != MODEL_TYPE:
            return None
        from .network import Config  # It may import torch, which only the workers need.

        return Config.parse(raw_config)
