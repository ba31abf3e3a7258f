"""An installed plugin, built in the test's own process or named to a server."""

from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import msgspec
import pluggy

from hookspecs import hooks
from hookspecs.plugin import Plugin


def load_plugin(name: str, **options: object) -> Plugin:
    """A new instance, whose options are checked as a server would check them."""
    for entry in entry_points(group="host.plugins"):
        if entry.name.replace("-", "_") == name.replace("-", "_"):
            cls: type[Plugin] = entry.load()
            return cls(msgspec.convert(options, cls.Options, dec_hook=lambda _, text: Path(text)))
    raise LookupError(f"no plugin {name} is installed; run `pip install -e .` in its folder")


def call_hook(plugin: Plugin, hook: str, **arguments: object) -> Any:
    """Give the hook those arguments that it takes. None if the plugin lacks it."""
    manager = pluggy.PluginManager("host")
    manager.add_hookspecs(hooks)
    manager.register(plugin)
    caller = getattr(manager.hook, hook)
    # A hook may gain arguments, and pluggy would warn of each that an older test leaves out.
    taken = {name for one in caller.get_hookimpls() for name in one.argnames}
    unused = dict.fromkeys(set(caller.spec.argnames) - taken)
    return next(iter(caller(**unused | arguments)), None)


def plugin_flags(name: str, **options: object) -> list[str]:
    """The flags of `host serve` that turn a plugin on with these options, or with the host's."""
    flags = [f"--plugins={name}"]
    for key, value in options.items():
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list | tuple):
            flags += [f"--{flag}={item}" for item in value]
        elif value is None or isinstance(value, Mapping):
            flags.append(f"--{flag}={msgspec.json.encode(value).decode()}")
        else:
            flags.append(f"--{flag}={value}")
    return flags
