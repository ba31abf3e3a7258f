"""The commands that plugins claim."""

from hookspecs import Config, ConfigError
from host.plugins.claims import installed_claims, with_claimants
from host.plugins.discovery import load_plugins
from host.plugins.errors import blame
from host.plugins.manager import Plugins
from host.plugins.settings import Settings

PREFIX = "command."


def claimed_commands() -> dict[str, str]:
    """For each command, one of the plugins that claim it."""
    claims = installed_claims(lambda name: name.startswith(PREFIX))
    return {claim.name.removeprefix(PREFIX): claim.plugin for claim in claims}


def summary(plugin: str) -> str:
    """It imports the plugin."""
    try:
        return load_plugins([plugin])[0].summary.removesuffix(".")
    except ConfigError:
        return f"Plugin {plugin} cannot be loaded; see host plugins"


def run(command: str, argv: list[str]) -> int:
    plugins = Plugins(with_claimants(Settings(Config(), {}), [PREFIX + command]))
    first = min(plugins.ranks.values())
    name, *rivals = (name for name, rank in plugins.ranks.items() if rank is first)
    if rivals:
        raise ConfigError(f"plugins {name} and {rivals[0]} both claim {command}; uninstall one")
    try:
        status = plugins.call_unguarded(name, "host_command", name=command, argv=argv)
    except ConfigError:  # Like `SystemExit`, it is how a command is meant to fail.
        raise
    except Exception:
        with blame(name, "host_command"):
            raise
    if not isinstance(status, int):
        raise ConfigError(f"plugin {name} claims {command}, but host_command gave no exit status")
    return status
