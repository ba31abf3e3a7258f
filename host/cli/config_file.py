"""`--config FILE.toml`."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hookspecs import Config, ConfigError
from hookspecs.validation import describe, suggest
from host.cli.plugins import owner_of
from host.common.keys import normalize_keys
from host.common.options import options_of, split_list
from host.common.vllm_options import advise
from host.plugins.discovery import PluginClass, installed_plugins, require_installed


@dataclass
class ConfigFile:
    path: Path | None = None
    own: dict[str, Any] = field(default_factory=dict)
    plugins: dict[str, dict[str, Any]] = field(default_factory=dict)
    """A table turns its plugin on, unless `--plugins` chooses."""

    def values(self, plugins: Sequence[PluginClass]) -> dict[str, Any]:
        """The options that the file gives to the host and to these plugins."""
        homes = dict.fromkeys([*options_of(Config), "plugins"], "the top level")
        tables = {"the top level": self.own}
        for plugin in plugins:
            homes |= dict.fromkeys(options_of(plugin.cls.Options), f"[plugins.{plugin.name}]")
            tables[f"[plugins.{plugin.name}]"] = self.plugins.get(plugin.name, {})
        for place, table in tables.items():
            for key in table:
                if key not in homes:
                    if advice := advise([key]):
                        raise ConfigError(f"{self.path}: {advice}")
                    if owner := owner_of(key):
                        raise ConfigError(f"{self.path}: {key} belongs in [plugins.{owner}]")
                    known = [*homes, *(f"[plugins.{name}]" for name in installed_plugins())]
                    raise ConfigError(f"{self.path}: unknown key {key!r}{suggest(key, known)}")
                if homes[key] != place:
                    raise ConfigError(f"{self.path}: {key} belongs in {homes[key]}, not in {place}")
        return {key: value for table in tables.values() for key, value in table.items()}


def read_config_file(path: Path) -> ConfigFile:
    try:
        own = _normalized(tomllib.loads(path.read_text("utf-8-sig")))
        plugins = own.pop("plugins", {})
        if isinstance(plugins, str):
            plugins = split_list(plugins)
        if isinstance(plugins, list):
            plugins = {str(name): {} for name in plugins}
        tables = {name: _normalized(table) for name, table in _normalized(plugins).items()}
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {describe(error)}") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
    for name in tables:
        require_installed(name, installed_plugins())
    return ConfigFile(path, own, tables)


def _normalized(table: object) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ValueError("plugins must be a list of names, or [plugins.NAME] tables")
    return normalize_keys(table.items())
