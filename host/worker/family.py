"""Finds the family that runs a model: the host's own, or a plugin's."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hookspecs import ConfigError
from hookspecs.models import ModelConfig
from host.common.model_files import quant_method
from host.models import own_family
from host.plugins.manager import Plugins, Rank


class Family(NamedTuple):
    config: ModelConfig
    plugin: str | None = None
    package: str | None = None
    """The plugin's, with its version, unless it is bundled and so has the host's."""


def find_family(raw: Mapping[str, Any], plugins: Plugins, ask: Callable[[str], Any]) -> Family:
    """`ask` calls one plugin's hook."""
    if not raw.get("model_type"):
        raise ConfigError("config.json: model_type: this field is required")
    what = f"a family for {raw['model_type']}"
    found = plugins.ask_one(what, ask, [Rank.NAMED])
    if not found and (own := own_family(raw)):
        family = Family(own)
    elif found := found or plugins.ask_one(what, ask, [Rank.BUNDLED, Rank.CLAIMED, Rank.ALWAYS]):
        name, config = found
        if not isinstance(config, ModelConfig):
            raise ConfigError(f"plugin {name}: host_model_family must return a ModelConfig")
        plugin = plugins.classes[name]
        family = Family(config, name, None if plugin.bundled else plugin.distribution)
    else:
        raise ConfigError(f"no plugin gives {what}; install one, or install hookhost again")
    if (method := quant_method(raw)) and method not in family.config.quant_methods:
        raise ConfigError(
            f"the checkpoint is quantized ({method}); use one with 16-bit or float32 weights"
        )
    return family
