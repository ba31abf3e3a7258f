"""The first steps of a start: the plugins' checks, the model's files, and the engine."""

import logging
import os
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from hookspecs import Backend, ConfigError
from hookspecs.model_files import read_json
from host.common.model_source import find_model, find_tokenizer
from host.plugins.claims import claims_of, claims_of_name, installed_claims, with_claimants
from host.plugins.manager import Plugins
from host.plugins.settings import Settings
from host.plugins.sources import ask_for_source
from host.runtime.preflight import run_preflight
from host.runtime.ranks import RankProcesses

if TYPE_CHECKING:
    from host.runtime.handle import EngineHandle

logger = logging.getLogger(__name__)

LONGEST_TEMP_PATH = 60  # A Unix socket's whole path has about 100 bytes.
API_HOOKS = {
    "host_chat_format",
    "host_check_config",
    "host_command",
    "host_generate_backend",
    "host_llm_methods",
    "host_media_reader",
    "host_middleware",
    "host_model_source",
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
        short = len(os.fsencode(tempfile.gettempdir())) <= LONGEST_TEMP_PATH
        self.runtime_dir = Path(tempfile.mkdtemp(prefix="hookhost-", dir=None if short else "/tmp"))
        self.ranks: RankProcesses | None = None
        try:
            pinned = config.revision if config.tokenizer == config.model else None
            self.tokenizer_dir = (
                find_tokenizer(config.tokenizer, pinned) if config.tokenizer else None
            )
            settings = self._add_claimants(settings, claims_of_name(config.model))
            self.model_dir = self._find_model(settings)
            raw_config = read_json(self.model_dir / "config.json")
            settings = self._add_claimants(settings, claims_of(raw_config))
            for name, claim in settings.claims.items():  # Only now, so that a refusal is one line.
                if not (plugin := self.plugins.classes[name]).bundled:
                    message = "Loading plugin %s (%s), which claims %s"
                    logger.info(message, name, plugin.distribution, claim)
            if not backend:
                self.ranks = RankProcesses(settings, self.model_dir, self.runtime_dir)
        except BaseException:
            self.close()
            raise

    def connect(self) -> "EngineHandle":
        """Call it on the event loop that will use the engine."""
        from host.runtime.client import EngineClient  # Only now: the ranks must not wait for these.
        from host.runtime.plugin_backend import PluginBackend

        if self._backend:
            return PluginBackend(*self._backend, self.model_dir)
        assert self.ranks
        return EngineClient(self.ranks)

    def close(self) -> None:
        if self.ranks:
            self.ranks.close()
        shutil.rmtree(self.runtime_dir, ignore_errors=True)

    def _find_model(self, settings: Settings) -> Path:
        config = self.config

        def claimed(folder: Path) -> Settings:
            return self._add_claimants(settings, claims_of(read_json(folder / "config.json")))

        def preflight(folder: Path, tensors: Collection[str]) -> None:
            run_preflight(claimed(folder), folder, tensors, self.runtime_dir)

        def pools(folder: Path) -> bool:
            claimed(folder)
            return bool(self.plugins.having("host_pooler"))

        dummy = config.load_format == "dummy"
        needs_tokenizer = not (dummy or config.tokenizer)
        if not (folder := ask_for_source(self.plugins, config, self.runtime_dir)):
            try:
                weights = not (self._backend or dummy)
                return find_model(
                    config.model, weights, needs_tokenizer, config.revision, preflight, pools
                )
            except ConfigError:
                self._blame_unloaded_claimant()
                raise
        return find_model(str(folder), weights=False, tokenizer=needs_tokenizer)

    def _blame_unloaded_claimant(self) -> None:
        for claim in installed_claims(claims_of_name(self.config.model).__contains__):
            if claim.plugin not in self.plugins.names:
                why = (
                    "needs the built-in engine" if self._backend else "--no-auto-plugins leaves out"
                )
                raise ConfigError(f"{self.config.model} is for plugin {claim.plugin}, which {why}")

    def _add_claimants(self, settings: Settings, matched: set[str]) -> Settings:
        """Every rank gets the result. Those that need the built-in engine load only with it."""
        settings = with_claimants(
            settings, matched, lambda one: not self._backend or {*one.hooks} <= API_HOOKS
        )
        for name in self.plugins.extend(settings):
            plugin, claim = self.plugins.classes[name], settings.claims[name]
            if "host_generate_backend" in plugin.hooks:
                raise ConfigError(
                    f"plugin {name} claims {claim}, but only a named plugin may replace the "
                    f"engine; add --plugins {name} or --no-auto-plugins"
                )
            self.plugins.call(name, "host_check_config", config=self.config)
        return settings

    def _find_backend(self) -> tuple[str, Backend] | None:
        """The plugin that replaces the built-in engine, and its engine."""
        plugins = self.plugins
        found = plugins.ask_one(
            "an engine",
            lambda name: plugins.call(name, "host_generate_backend", config=self.config),
        )
        for name, plugin in plugins.classes.items():
            if found and name != found[0] and (needed := sorted({*plugin.hooks} - API_HOOKS)):
                raise ConfigError(
                    f"plugin {name} needs the built-in engine, where {needed[0]} runs, "
                    f"and plugin {found[0]} replaces that engine"
                )
        return found
