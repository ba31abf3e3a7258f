"""The first steps of a start: the plugins' checks, the model's files, and the engine."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from hookspecs import Backend, ConfigError
from host.common.model_files import find_model
from host.plugins.manager import Plugins
from host.plugins.settings import Settings
from host.runtime.ranks import RankProcesses

if TYPE_CHECKING:
    from host.runtime.client import Describe
    from host.runtime.handle import EngineHandle

LONGEST_TEMP_PATH = 60  # A Unix socket's whole path has about 100 bytes.
API_HOOKS = {
    "host_check_config",
    "host_generate_backend",
    "host_llm_methods",
    "host_routes",
    "host_wrap_generate",
}


class Launcher:
    """The built-in engine starts at once, so that it loads while the caller does its imports."""

    def __init__(self, settings: Settings) -> None:
        self.config = config = settings.config
        self.plugins = Plugins(settings)
        for name in self.plugins.names:
            self.plugins.call(name, "host_check_config", config=config)
        self._backend = backend = self._find_backend()
        dummy = config.load_format == "dummy"
        self.model_dir = find_model(config.model, weights=not backend, dummy=dummy)

        short = len(os.fsencode(tempfile.gettempdir())) <= LONGEST_TEMP_PATH
        self.runtime_dir = Path(tempfile.mkdtemp(prefix="hookhost-", dir=None if short else "/tmp"))
        self.ranks = None if backend else RankProcesses(settings, self.model_dir, self.runtime_dir)

    def connect(self, vocabulary: "Describe") -> "EngineHandle":
        """Call it on the event loop that will use the engine."""
        from host.runtime.client import EngineClient  # Only now: the ranks must not wait for these.
        from host.runtime.plugin_backend import PluginBackend

        if self._backend:
            return PluginBackend(*self._backend, self.model_dir)
        assert self.ranks
        return EngineClient(self.ranks, vocabulary)

    def close(self) -> None:
        if self.ranks:
            self.ranks.close()
        shutil.rmtree(self.runtime_dir, ignore_errors=True)

    def _find_backend(self) -> tuple[str, Backend] | None:
        """The plugin that replaces the built-in engine, and its engine."""
        plugins = self.plugins
        found = plugins.ask_one(
            "an engine",
            lambda name: plugins.call(name, "host_generate_backend", config=self.config),
        )
        for name, hooks in plugins.hooks.items():
            if found and name != found[0] and (needed := sorted({*hooks} - API_HOOKS)):
                raise ConfigError(
                    f"plugin {name} needs the built-in engine, where {needed[0]} runs, "
                    f"and plugin {found[0]} replaces that engine"
                )
        return found
