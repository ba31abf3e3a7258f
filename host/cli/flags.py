"""Turns typed options into flags, and the flags' text back into values."""

import argparse
from typing import Any

import msgspec
from msgspec import inspect

from hookspecs import ConfigError
from host.common.options import LISTS, Option, flag, split_list


def add_flag(group: argparse._ActionsContainer, option: Option, *aliases: str) -> None:
    settings: dict[str, Any] = {"metavar": option.name.rpartition("_")[2].upper()}
    if option.takes_only(inspect.BoolType):
        settings = {"action": argparse.BooleanOptionalAction}
    elif option.takes_only(*LISTS):
        settings["action"] = "append"
    elif option.takes_only(inspect.LiteralType):
        settings["metavar"] = "|".join(option.choices)
    default = f" Default: {option.default}." if option.default else ""
    help = (option.help + default).replace("%", "%%")
    names = flag(option.name), *aliases
    group.add_argument(*names, default=argparse.SUPPRESS, help=help, **settings)


def parse_flag(option: Option, given: str | list[str] | bool) -> object:
    """A list's flag may be repeated, and may hold commas."""
    if isinstance(given, list):
        items = split_list(",".join(given))
        typed: object = [_literal(item) for item in items]
        return items if _accepts(option, items) else typed
    return given if isinstance(given, bool) or _accepts(option, given) else _literal(given)


def _accepts(option: Option, value: object) -> bool:
    try:
        option.convert(value)
    except ConfigError:
        return False
    return True


def _literal(text: str) -> object:
    for read in (int, float, msgspec.json.decode):
        try:
            return read(text)
        except ValueError:
            continue
    return text
