"""The user's validated settings, from which each process starts."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from hookspecs import Config, ConfigError, RequestError
from hookspecs.validation import suggest
from host.common.options import build_options, options_of
from host.common.validation import to_plain
from host.common.vllm_options import advise, respell
from host.plugins.discovery import PluginClass, host_options
from host.plugins.errors import blame


class Settings(msgspec.Struct, frozen=True):
    config: Config
    plugins: dict[str, dict[str, Any]]
    """Each plugin's options, in the order of `--plugins`, and then those of the claimants."""
    claims: dict[str, str] = {}
    """For each plugin that was not named, the claim that activated it."""
    default_budget: bool = False
    """Whether `max_num_batched_tokens` was left to the device."""


def build_settings(values: Mapping[str, object], plugins: Sequence[PluginClass]) -> Settings:
    """Hand each value to the host or the plugin that declares it."""
    groups = [host_options(plugins), *(options_of(plugin.cls.Options) for plugin in plugins)]
    known = [name for group in groups for name in group]
    if unknown := [name for name in values if name not in known]:
        hint = suggest(unknown[0], known) or "; a plugin's option needs its name in plugins"
        raise ConfigError(advise(unknown) or f"unknown option {unknown[0]!r}{hint}")
    own, *theirs = ({n: values[n] for n in group if n in values} for group in groups)
    own = {name: respell(name, value) for name, value in own.items()}

    chosen = {}
    for plugin, options in zip(plugins, theirs, strict=True):
        with blame(plugin.name, "its options"):
            try:
                chosen[plugin.name] = to_plain(build_options(plugin.cls.Options, options))
            except RequestError as error:
                raise ConfigError(str(error)) from None
    config = _fit_together(build_options(Config, own), own)
    return Settings(config, chosen, default_budget="max_num_batched_tokens" not in own)


def _fit_together(config: Config, given: Mapping[str, object]) -> Config:
    """Adapt the defaults to the options that were given, and refuse contradictions."""
    if config.tensor_parallel_size % config.nnodes:
        raise ConfigError(
            f"--tensor-parallel-size {config.tensor_parallel_size} counts the ranks of all "
            f"machines, so it must be a multiple of --nnodes {config.nnodes}"
        )
    if config.node_rank >= config.nnodes:
        raise ConfigError(f"--node-rank {config.node_rank} is not below --nnodes {config.nnodes}")
    length, pool = config.max_model_len, config.kv_cache_tokens
    if length and pool and length > pool:
        raise ConfigError(
            f"--max-model-len {length} exceeds --kv-cache-tokens {pool}; leave one of them out"
        )
    seqs, budget = config.max_num_seqs, config.max_num_batched_tokens
    if seqs <= budget:
        return config
    if "max_num_seqs" not in given:
        return msgspec.structs.replace(config, max_num_seqs=budget)
    if "max_num_batched_tokens" not in given:
        return msgspec.structs.replace(config, max_num_batched_tokens=seqs)
    raise ConfigError(
        f"--max-num-seqs {seqs} exceeds --max-num-batched-tokens {budget}, "
        "and each sequence needs a token in every step"
    )
