"""One process's plugin instances, and the contexts that their hooks are given."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pluggy

from hookspecs import Config, ConfigError, hooks
from hookspecs.metrics import Registry
from host.common.options import options_of
from host.common.validation import convert
from host.plugins.discovery import load_plugins
from host.plugins.errors import blame
from host.plugins.settings import Settings

logger = logging.getLogger(__name__)


class Plugins:
    """Calls hooks on one plugin at a time, so that each has its own context and its own errors."""

    def __init__(self, settings: Settings) -> None:
        self.names = list(settings.plugins)
        self.hooks: dict[str, tuple[str, ...]] = {}
        self.deciding_options: dict[str, object] = {}
        """The values of the options that change results, where they are not the default."""
        self._managers: dict[str, pluggy.PluginManager] = {}
        for plugin in load_plugins(self.names):
            self.hooks[plugin.name] = plugin.hooks
            manager = self._managers[plugin.name] = pluggy.PluginManager("host")
            manager.add_hookspecs(hooks)
            with blame(plugin.name, "__init__"):
                options = convert(settings.plugins[plugin.name], plugin.cls.Options)
                manager.register(plugin.cls(options), plugin.name)
            self.deciding_options |= {
                name: settings.plugins[plugin.name][name]
                for name, option in options_of(plugin.cls.Options).items()
                if option.changes_results and getattr(options, name) != option.default
            }

    def call(self, name: str, hook: str, **arguments: object) -> Any:
        """The plugin's answer, or None if it has none or lacks the hook."""
        with blame(name, hook):
            answers = getattr(self._managers[name].hook, hook)(**arguments)
        return answers[0] if answers else None

    def ask_one(self, what: str, ask: Callable[[str], Any]) -> tuple[str, Any] | None:
        """The name and the answer of the only plugin that has one."""
        answers = {name: answer for name in self.names if (answer := ask(name)) is not None}
        if len(answers) > 1:
            raise ConfigError(f"plugins {' and '.join(answers)} each give {what}")
        return next(iter(answers.items()), None)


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
