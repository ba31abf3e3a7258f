"""Finds plugins through their entry points, and rejects mistakes that pluggy would ignore."""

import inspect
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import Distribution, EntryPoint, distributions
from itertools import chain

import msgspec
import pluggy

from hookspecs import API_VERSION, Config, ConfigError, Plugin, hooks
from hookspecs.validation import describe, suggest
from host.common.keys import normalize
from host.common.options import Option, flag, options_of
from host.plugins.errors import FAULTS

GROUP, CLAIMS = "host.plugins", "host.claims"
OWN_DISTRIBUTION = "hookhost"
HOOKS = {name: spec for name, spec in vars(hooks).items() if name.startswith("host_")}
RESERVED_OPTIONS = ("help", "config", "plugins")
ADDED_OPTIONS = dict.fromkeys(
    [
        "auto_plugins",
        "chat_template",
        "gpu_memory_utilization",
        "batch_invariant",
        "enforce_eager",
        "kv_cache_dtype",
        "log_level",
        "logprobs_mode",
        "precision",
        "reasoning_parser",
        "revision",
        "sse_keep_alive_interval",
        "tokenizer",
        "tool_call_parser",
    ],
    (1, 1),
)
"""The host's options that are newer than API 1.0, each with the version that added it."""
ORDERING_MARKS = ("wrapper", "hookwrapper", "tryfirst", "trylast")
NO_SCANS = {"PYDANTIC_DISABLE_PLUGINS": "__all__", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
"""Their own search for entry points would fail on a malformed file, and stop the server."""


@dataclass(frozen=True)
class PluginClass:
    name: str
    cls: type[Plugin]
    hooks: tuple[str, ...]
    distribution: str
    bundled: bool

    @property
    def summary(self) -> str:
        return inspect.cleandoc(self.cls.__doc__ or "").partition("\n")[0]


def is_bundled(entry: EntryPoint) -> bool:
    """Whether it ships in the host's own package."""
    return distribution(entry).startswith(f"{OWN_DISTRIBUTION} ")


def distribution(entry: EntryPoint) -> str:
    return _label(entry.dist) if entry.dist else "an unknown distribution"


def installed_plugins() -> dict[str, list[EntryPoint]]:
    """Every plugin's entry points, by name. It imports none of them.

    Another package may have had a bundled plugin's name first, so the bundled one gives way.
    """
    entries = sorted((e for e in scan()[0] if e.group == GROUP), key=lambda entry: entry.name)
    taken = {normalize(entry.name) for entry in entries if not is_bundled(entry)}
    found: dict[str, list[EntryPoint]] = {}
    for entry in entries:
        name = normalize(entry.name)
        if name in taken and is_bundled(entry):
            name = f"{OWN_DISTRIBUTION}_{name}"
        found.setdefault(name, []).append(entry)
    return found


def host_options(plugins: Iterable[PluginClass]) -> dict[str, Option]:
    """The host's options, less the newer ones whose names these plugins had first."""
    theirs = {
        name
        for plugin in plugins
        for name in options_of(plugin.cls.Options)
        if plugin.cls.requires_api < ADDED_OPTIONS.get(name, (0, 0))
    }
    return {name: option for name, option in options_of(Config).items() if name not in theirs}


def scan() -> tuple[list[EntryPoint], dict[str, str]]:
    """The entry points, and what is wrong with each distribution that cannot list its own.

    `importlib.metadata.entry_points` would raise for all of them if one's file were malformed.
    """
    entries: dict[tuple[str, ...], list[EntryPoint]] = {}
    unreadable = {}
    for one in distributions():
        try:
            if own := [entry for entry in one.entry_points if entry.group in (GROUP, CLAIMS)]:
                # One that is on the path twice, as an editable one may be, counts once.
                entries.setdefault((_label(one), *sorted(entry.name for entry in own)), own)
        except (OSError, TypeError, ValueError) as error:
            unreadable[_label(one)] = f"its entry_points.txt is malformed ({describe(error)})"
    return [*chain(*entries.values())], unreadable


@lru_cache  # Each read of `metadata` parses a whole README.
def _label(one: Distribution) -> str:
    with suppress(OSError, KeyError, TypeError, ValueError):
        if "Name" in (metadata := one.metadata):
            return f"{metadata['Name']} {metadata['Version']}"
    return f"a distribution without metadata in {one.locate_file('')}"


def require_installed(name: str, installed: Collection[str]) -> None:
    if name not in installed:
        names = ", ".join(installed) or "none"
        hint = suggest(name, installed) or "".join(f"; {a}: {b}" for a, b in scan()[1].items())
        raise ConfigError(f"unknown plugin {name!r} (installed: {names}){hint}")


def load_plugins(names: Iterable[str]) -> list[PluginClass]:
    """Import and check the named plugins, and no others."""
    if scan()[1]:
        os.environ.update(NO_SCANS)
    installed = installed_plugins()
    owners: dict[str, str] = {}
    plugins: list[PluginClass] = []
    for name in map(normalize, names):
        require_installed(name, installed)
        if any(plugin.name == name for plugin in plugins):
            raise ConfigError(f"plugin {name} is named twice")
        try:
            plugin = _load(name, installed[name])
            taken = owners | dict.fromkeys([*host_options([plugin]), *RESERVED_OPTIONS], "the host")
            for option in options_of(plugin.cls.Options):
                if option in taken:
                    raise ConfigError(f"its flag {flag(option)} is taken by {taken[option]}")
                owners[option] = f"plugin {name}"
        except ConfigError as error:
            raise ConfigError(f"plugin {name}: {error}") from None
        except FAULTS as error:
            raise ConfigError(f"plugin {name} cannot be loaded: {describe(error)}") from error
        plugins.append(plugin)
    return plugins


def _load(name: str, entries: list[EntryPoint]) -> PluginClass:
    if len(entries) > 1:
        raise ConfigError(f"{' and '.join(map(distribution, entries))} both provide it; remove one")
    if not entries[0].pattern.match(entries[0].value):
        raise ConfigError(f"its entry point is {entries[0].value!r}, and not module:Class")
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
    return PluginClass(
        name, cls, _checked_hooks(cls), distribution(entries[0]), is_bundled(entries[0])
    )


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
