"""Asks plugins for a model that is not a folder of safetensors files."""

from pathlib import Path

from hookspecs import Config, ConfigError
from host.plugins.manager import Plugins


def ask_for_source(plugins: Plugins, config: Config, runtime_dir: Path) -> Path | None:
    """The folder with its config.json and tokenizer, if a plugin answers `host_model_source`."""

    def ask(name: str) -> object:
        if name not in plugins.having("host_model_source"):
            return None
        (scratch := runtime_dir / "sources" / name).mkdir(parents=True)
        return plugins.call(name, "host_model_source", config=config, scratch=scratch)

    if not (found := plugins.ask_one(f"the model {config.model}", ask)):
        return None
    if not (isinstance(folder := found[1], Path) and folder.is_dir()):
        raise ConfigError(f"plugin {found[0]}: host_model_source must return a folder's Path")
    return folder
