"""argparse, with errors of one line that name the nearest right word."""

import argparse
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NoReturn

from hookspecs import ConfigError
from host.common.options import split_list
from host.common.validation import suggest


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None = None, **settings: Any) -> None:
        super().__init__(prog, description=description, allow_abbrev=False, **settings)

    @property
    def flags(self) -> list[str]:
        return [flag for action in self._actions for flag in action.option_strings]

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        arguments, unknown = self.parse_known_args(argv)
        self.refuse(unknown)
        return arguments

    def refuse(self, unknown: Sequence[str], more: Iterable[str] = (), advice: str = "") -> None:
        """Name the nearest of its flags and `more`, or else give the advice."""
        if unknown:
            word = unknown[0].partition("=")[0]
            hint = suggest(word, [*self.flags, *more]) or advice or f"; see {self.prog} --help"
            raise ConfigError(f"unknown argument {word}{hint}")

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}; see {self.prog} --help")

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            raise _unknown(action.dest, value, list(action.choices))


def _unknown(what: str, word: str, known: Collection[str]) -> ConfigError:
    hint = suggest(word.lower(), known) or suggest(word.upper(), known)
    return ConfigError(f"unknown {what} {word!r} (there are {', '.join(known)}){hint}")


def choose_workloads(text: str, known: Collection[str]) -> list[str]:
    """Those that `text` lists, in any case, each once."""
    names = {name.lower(): name for name in known}
    words = split_list(text) or [text]
    for word in words:
        if word.lower() not in names:
            raise _unknown("workload", word, known)
    return list(dict.fromkeys(names[word.lower()] for word in words))


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
