"""argparse, with errors of one line."""

import argparse
from typing import Any, NoReturn

from hookspecs import ConfigError


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None = None, **settings: Any) -> None:
        super().__init__(prog, description=description, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}; see {self.prog} --help")


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
