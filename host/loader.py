"""Finds plugins through their entry points, and refuses what pluggy would pass over in silence."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points

import msgspec
import pluggy

from hookspecs import API_VERSION, Config, ConfigError, Plugin, hooks
from host.options import flag, options_of
from host.validation import describe, suggest

GROUP = "host.plugins"
HOOKS = {name: spec for name, spec in vars(hooks).items() if name.startswith("host_")}
RESERVED_OPTIONS = ("help", "config", "plugins")
ORDERING_MARKS = ("wrapper", "hookwrapper", "tryfirst", "trylast")


@dataclass(frozen=True)
class PluginClass:
    name: str
    cls: type[Plugin]
    hooks: tuple[str, ...]


def normalize(name: str) -> str:
    return name.strip().replace("-", "_")


def distribution(entry: EntryPoint) -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else "an unknown distribution"


def installed_plugins() -> dict[str, list[EntryPoint]]:
    """Every plugin's entry points, by name. It imports none of them."""
    found: dict[str, list[EntryPoint]] = {}
    for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name):
        found.setdefault(normalize(entry.name), []).append(entry)
    return found


def require_installed(name: str, installed: Mapping[str, object]) -> None:
    if name not in installed:
        names = ", ".join(installed) or "none"
        raise ConfigError(f"unknown plugin {name!r} (installed: {names}){suggest(name, installed)}")


def load_plugins(names: Iterable[str]) -> list[PluginClass]:
    """Import and check the named plugins, and no others."""
    installed = installed_plugins()
    owners = dict.fromkeys([*options_of(Config), *RESERVED_OPTIONS], "the host")
    plugins: list[PluginClass] = []
    for name in map(normalize, names):
        require_installed(name, installed)
        if any(plugin.name == name for plugin in plugins):
            raise ConfigError(f"plugin {name} is named twice")
        try:
            plugin = _load(name, installed[name])
            for option in options_of(plugin.cls.Options):
                if owners.setdefault(option, f"plugin {name}") != f"plugin {name}":
                    raise ConfigError(f"its flag {flag(option)} is taken by {owners[option]}")
        except ConfigError as error:
            raise ConfigError(f"plugin {name}: {error}") from None
        except (Exception, SystemExit) as error:
            raise ConfigError(f"plugin {name} cannot be loaded: {describe(error)}") from error
        plugins.append(plugin)
    return plugins


def _load(name: str, entries: list[EntryPoint]) -> PluginClass:
    if len(entries) > 1:
        raise ConfigError(f"{' and '.join(map(distribution, entries))} both provide it; remove one")
    cls = entries[0].load()
    if not (isinstance(cls, type) and issubclass(cls, Plugin)):
        raise ConfigError(f"{entries[0].value} is not a subclass of hookspecs.Plugin")
    match getattr(cls, "requires_api", None):
        case (int(major), int(minor)):
            if major != API_VERSION[0] or minor > API_VERSION[1]:
                have = "{}.{}".format(*API_VERSION)
                raise ConfigError(f"it needs plugin API {major}.{minor}, and this host has {have}")
        case _:
            raise ConfigError(f"it must state requires_api = {API_VERSION}")
    if not issubclass(cls.Options, msgspec.Struct):
        raise ConfigError("its Options class must extend hookspecs.Options")
    return PluginClass(name, cls, _checked_hooks(cls))


def _checked_hooks(cls: type[Plugin]) -> tuple[str, ...]:
    manager = pluggy.PluginManager("host")
    found: list[str] = []
    for name, method in inspect.getmembers(cls, inspect.isroutine):
        marks = manager.parse_hookimpl_opts(cls, name)
        hook = (marks and marks.get("specname")) or name
        if marks is None and not name.startswith("host_"):
            continue
        if hook not in HOOKS:
            if marks and marks.get("optionalhook"):  # A hook of a later API version.
                continue
            raise ConfigError(f"{hook} is not a hook{suggest(hook, HOOKS)}")
        if marks is None:
            raise ConfigError(f"{name} lacks the @hookimpl mark")
        if hook in found:
            raise ConfigError(f"it implements {hook} twice")
        if used := [mark for mark in ORDERING_MARKS if marks.get(mark)]:
            raise ConfigError(f"{name} uses {used[0]}, but hooks run in the order of --plugins")
        if inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method):
            raise ConfigError(f"{name} is async, but hooks are never awaited")
        if inspect.isgeneratorfunction(method):
            raise ConfigError(f"{name} is a generator, but hooks are never iterated")
        offered = inspect.signature(HOOKS[hook]).parameters
        takes_self = inspect.isfunction(inspect.getattr_static(cls, name))
        for parameter in list(inspect.signature(method).parameters.values())[takes_self:]:
            plain = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
            if (
                not plain
                or parameter.default is not parameter.empty
                or parameter.name not in offered
            ):
                raise ConfigError(
                    f"{name} takes {parameter}, which would never be filled; it may take "
                    f"{', '.join(offered)}, as plain arguments without defaults"
                )
        found.append(hook)
    return tuple(found)
