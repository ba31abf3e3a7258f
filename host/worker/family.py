"""Finds the family that runs a model: the host's own, or a plugin's."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hookspecs import ConfigError
from hookspecs.models import ModelConfig
from host.common.model_files import quant_method
from host.models import own_family
from host.plugins.manager import Plugins, Rank

logger = logging.getLogger(__name__)


class Family(NamedTuple):
    config: ModelConfig
    plugin: str | None = None
    package: str | None = None
    """The plugin's, with its version, unless it is bundled and so has the host's."""


def find_family(raw: Mapping[str, Any], plugins: Plugins, ask: Callable[[str], Any]) -> Family:
    """`ask` calls one plugin's hook."""
    if not raw.get("model_type"):
        raise ConfigError("config.json: model_type: this field is required")
    method, passed_over = quant_method(raw), False
    for rank in Rank:
        if rank is Rank.BUNDLED and (own := own_family(raw)):
            if method in (None, *own.quant_methods):
                return Family(own)
            passed_over = True
        if passed_over and rank is Rank.ALWAYS:
            break  # The fallback reads no quantized checkpoint either, and is slow to ask.
        if found := plugins.ask_one(f"a family for {raw['model_type']}", ask, [rank]):
            name, config = found
            if not isinstance(config, ModelConfig):
                raise ConfigError(f"plugin {name}: host_model_family must return a ModelConfig")
            if method in (None, *config.quant_methods):
                if rank is Rank.ALWAYS:
                    _warn_of_claimants(plugins, raw["model_type"], name)
                plugin = plugins.classes[name]
                return Family(config, name, None if plugin.bundled else plugin.distribution)
            passed_over = True
    if passed_over:
        raise ConfigError(
            f"the checkpoint is quantized ({method}), and no loaded plugin reads it; "
            "install one that does, or use a checkpoint with 16-bit weights"
        )
    raise ConfigError(f"no plugin gives a family for {raw['model_type']}; install hookhost again")


def _warn_of_claimants(plugins: Plugins, model_type: str, instead: str) -> None:
    for name in plugins.having("host_model_family"):
        if plugins.ranks[name] in (Rank.NAMED, Rank.CLAIMED):
            logger.warning("Plugin %s declined %s, so %s runs it", name, model_type, instead)
