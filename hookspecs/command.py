"""Command lines that fail as the host's own do."""

import argparse
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NoReturn

from hookspecs.errors import ConfigError
from hookspecs.validation import suggest


class Parser(argparse.ArgumentParser):
    """argparse, whose errors are a `ConfigError` that names the nearest right word."""

    def __init__(self, prog: str, description: str | None = None, **settings: Any) -> None:
        super().__init__(prog, description=description, allow_abbrev=False, **settings)

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        arguments, unknown = self.parse_known_args(argv)
        self.refuse(unknown)
        return arguments

    def refuse(self, unknown: Sequence[str], more: Iterable[str] = (), advice: str = "") -> None:
        """If any argument is unknown, name the nearest of its flags and `more`, or the advice."""
        if unknown:
            word, advice = unknown[0].partition("=")[0], advice or f"see {self.prog} --help"
            hint = suggest(word, [*self.flags, *more]) or f"; {advice}"
            raise ConfigError(f"unknown argument {word}{hint}")

    @property
    def flags(self) -> list[str]:
        return [flag for action in self._actions for flag in action.option_strings]

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}; see {self.prog} --help")

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            raise unknown_choice(action.dest, value, list(action.choices))


def unknown_choice(what: str, word: str, known: Collection[str]) -> ConfigError:
    """The error for a word that is not among the choices."""
    hint = suggest(word.lower(), known) or suggest(word.upper(), known)
    return ConfigError(f"unknown {what} {word!r} (there are {', '.join(known)}){hint}")
