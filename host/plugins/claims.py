"""Activates the plugins that claim a model or a command. Finding them imports none."""

import logging
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from hookspecs import ConfigError
from host.common.model_files import quant_method
from host.plugins.discovery import (
    CLAIMS,
    GROUP,
    PluginClass,
    distribution,
    installed_plugins,
    is_bundled,
    load_plugins,
    scan,
)
from host.plugins.settings import Settings

logger = logging.getLogger(__name__)

ALWAYS = "always"
"""Only bundled plugins may claim this. They add a suffix, as entry points' names must differ."""


class Claim(NamedTuple):
    name: str
    plugin: str
    bundled: bool


def installed_claims(matching: Callable[[str], bool] = bool) -> list[Claim]:
    """A claim is of the plugin whose entry point, in the same package, names the same class."""
    installed, claims = installed_plugins().items(), set()
    plugins = {(distribution(e), e.value): name for name, entries in installed for e in entries}
    for entry in scan()[0]:
        name = ALWAYS if entry.name.partition(".")[0] == ALWAYS else entry.name
        if entry.group != CLAIMS or not matching(name):
            continue
        if not (plugin := plugins.get((distribution(entry), entry.value))):
            problem = f"lists {entry.value} in {CLAIMS}, but not in {GROUP}"
            logger.warning("Ignoring the claim %s: %s %s", entry.name, distribution(entry), problem)
        elif name == ALWAYS and not is_bundled(entry):
            logger.warning("Ignoring plugin %s's claim %s: it is not bundled", plugin, ALWAYS)
        else:
            claims.add(Claim(name, plugin, is_bundled(entry)))
    return sorted(claims)


def advise_pooler() -> str:
    """What to run for embeddings. A plugin that claims BERT has a pooler."""
    names = [claim.plugin for claim in installed_claims("model_type.bert".__eq__)]
    serve = "run `host serve sentence-transformers/all-MiniLM-L6-v2`, or another encoder"
    if not names:
        return f"install a plugin with a pooler, as `make install` does, and {serve}"
    return f"{serve}, or start this model with --plugins {names[0]}"


def claims_of(raw_config: Mapping[str, Any]) -> set[str]:
    """The claims that a model's config.json matches."""
    keys = {"model_type": raw_config.get("model_type"), "quant_method": quant_method(raw_config)}
    return {ALWAYS, *(f"{key}.{value}" for key, value in keys.items() if value)}


def claims_of_name(model: str) -> set[str]:
    """The claims that a model's name matches, before anything has been read."""
    suffix = re.search(r"[.\-_]([^\W_]+)/*$", model)
    claims = {f"suffix.{suffix[1].lower()}"} if suffix else set()
    return claims | ({"tagged"} if re.fullmatch(r".+:[\w.-]*", model) else set())


def with_claimants(
    settings: Settings,
    matched: Collection[str],
    usable: Callable[[PluginClass], bool] = lambda _: True,
) -> Settings:
    """Append the plugins that have one of these claims, with their default options."""
    plugins, claims = dict(settings.plugins), dict(settings.claims)
    for claim in installed_claims(matched.__contains__):
        if claim.plugin in plugins or not (claim.bundled or settings.config.auto_plugins):
            continue
        try:
            [plugin] = load_plugins([claim.plugin])
        except ConfigError as error:
            raise ConfigError(f"{error} (it claims {claim.name}; mend or uninstall it)") from None
        if usable(plugin):
            plugins[claim.plugin], claims[claim.plugin] = {}, claim.name
    return replace(settings, plugins=plugins, claims=claims)
