"""One process's plugin instances, and the contexts that their hooks are given."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import pluggy

from hookspecs import Config, ConfigError, hooks
from hookspecs.metrics import Registry
from host.common.options import decode_path, options_of
from host.plugins.claims import ALWAYS
from host.plugins.discovery import PluginClass, load_plugins
from host.plugins.errors import blame
from host.plugins.settings import Settings

logger = logging.getLogger(__name__)


class Rank(IntEnum):
    """Where only one plugin may answer a hook, the lowest that does wins."""

    NAMED = 0
    BUNDLED = 1
    CLAIMED = 2
    ALWAYS = 3


class Plugins:
    """Calls hooks on one plugin at a time, so that each has its own context and its own errors."""

    def __init__(self, settings: Settings) -> None:
        self.classes: dict[str, PluginClass] = {}
        self.ranks: dict[str, Rank] = {}
        self.deciding_options: dict[str, object] = {}
        """The values of the options that change results, where they are not the default."""
        self._managers: dict[str, pluggy.PluginManager] = {}
        self.extend(settings)

    @property
    def names(self) -> list[str]:
        return list(self.classes)

    @property
    def shown(self) -> list[str]:
        """Those to tell the user of: all but the bundled ones that were not named."""
        return [name for name, rank in self.ranks.items() if rank in (Rank.NAMED, Rank.CLAIMED)]

    def having(self, hook: str) -> list[str]:
        return [name for name, plugin in self.classes.items() if hook in plugin.hooks]

    def extend(self, settings: Settings) -> list[str]:
        """Build the plugins that it does not have yet, and return their names."""
        self.settings = settings
        new = [one for one in load_plugins(settings.plugins) if one.name not in self.classes]
        for plugin in new:
            name, given = plugin.name, settings.plugins[plugin.name]
            self.classes[name], self.ranks[name] = plugin, _rank(plugin, settings.claims.get(name))
            manager = self._managers[name] = pluggy.PluginManager("host")
            manager.add_hookspecs(hooks)
            with blame(name, "__init__"):
                kind = plugin.cls.Options
                options = msgspec.convert(given, kind, str_keys=True, dec_hook=decode_path)
                manager.register(plugin.cls(options), name)
            self.deciding_options |= {
                key: given[key]
                for key, option in options_of(kind).items()
                if option.changes_results
                and key in given
                and getattr(options, key) != option.default
            }
        return [plugin.name for plugin in new]

    def call(self, name: str, hook: str, /, **arguments: object) -> Any:
        """The plugin's answer, or None if it has none or lacks the hook."""
        with blame(name, hook):
            return self.call_unguarded(name, hook, **arguments)

    def call_unguarded(self, name: str, hook: str, /, **arguments: object) -> Any:
        answers = getattr(self._managers[name].hook, hook)(**arguments)
        return answers[0] if answers else None

    def ask_one(
        self, what: str, ask: Callable[[str], Any], ranks: Iterable[Rank] = tuple(Rank)
    ) -> tuple[str, Any] | None:
        """The name and the answer of the plugin of lowest rank that has one."""
        for rank in ranks:
            peers = [name for name in self.ranks if self.ranks[name] is rank]
            answers = {name: answer for name in peers if (answer := ask(name)) is not None}
            if len(answers) > 1:
                advice = "" if rank is Rank.NAMED else "; choose one with --plugins"
                raise ConfigError(f"plugins {' and '.join(answers)} each give {what}{advice}")
            if answers:
                return answers.popitem()
        return None


def _rank(plugin: PluginClass, claim: str | None) -> Rank:
    if claim is None:
        return Rank.NAMED
    if claim == ALWAYS:
        return Rank.ALWAYS
    return Rank.BUNDLED if plugin.bundled else Rank.CLAIMED


@dataclass(frozen=True)
class Services:
    """What a process offers to its plugins."""

    config: Config
    plugins: Plugins
    metrics: Registry
    runtime_dir: Path
    fail: Callable[[str], None]
    defer: Callable[[str, Callable[[], object]], object]
    """Takes what to call a clean-up in the log, and the clean-up."""


class PluginContext:
    """Implements `hookspecs.Context`."""

    def __init__(self, name: str, services: Services) -> None:
        self.config = services.config
        self.metrics = services.metrics
        self._name = name
        self._services = services

    @property
    def runtime_dir(self) -> Path:
        folder = self._services.runtime_dir / "plugins" / self._name
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def defer(self, cleanup: Callable[[], object]) -> None:
        what = f"{getattr(cleanup, '__qualname__', 'a clean-up')} of plugin {self._name}"
        self._services.defer(what, partial(_clean_up, what, cleanup))

    def fail(self, reason: str) -> None:
        self._services.fail(f"plugin {self._name}: {reason}")


def _clean_up(what: str, cleanup: Callable[[], object]) -> None:
    try:
        cleanup()
    except ConfigError as error:  # From a hook, whose traceback is in the log already.
        logger.error("%s", error)
    except BaseException:
        logger.exception("An error in %s", what)
