"""Asks plugins for their poolers while a model is built."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, cast

from msgspec.structs import replace

from hookspecs import ConfigError, Pooler
from hookspecs.models import ModelConfig, Network, Poolable
from host.plugins.errors import require_methods
from host.plugins.manager import Plugins
from host.worker.pooling import BoundPooler


def without_missing_head(config: ModelConfig, stored: Collection[str]) -> ModelConfig | None:
    """An embedding model may be saved without its head. Tied, that takes no memory."""
    if not config.causal or config.tie_word_embeddings or config.embedding_names[1] in stored:
        return None
    return replace(config, tie_word_embeddings=True)


def find_poolers(plugins: Plugins, ask: Callable[[str], Any]) -> dict[str, Pooler]:
    """`ask` calls one plugin's hook."""
    answers = {name: ask(name) for name in plugins.having("host_pooler")}
    poolers = {name: one for name, one in answers.items() if one is not None}
    for name, pooler in poolers.items():
        require_methods(name, pooler, Pooler)
        if getattr(pooler, "rows", None) not in ("last", "all"):
            raise ConfigError(f'plugin {name}: its Pooler needs rows, either "last" or "all"')
        length = getattr(pooler, "max_length", 0)
        if not (length is None or (isinstance(length, int) and length > 0)):
            raise ConfigError(f"plugin {name}: its Pooler needs a max_length, positive or None")
    return poolers


def bind(poolers: Mapping[str, Pooler], model: Network, causal: bool) -> dict[str, BoundPooler]:
    if poolers and not getattr(model, "final_hidden", None):
        raise ConfigError(
            f"plugin {next(iter(poolers))} cannot pool this model, whose family has no final_hidden"
        )
    return {
        name: BoundPooler(one, one.rows == "all", cast(Poolable, model).final_hidden, not causal)
        for name, one in poolers.items()
    }
