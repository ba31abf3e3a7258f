"""The table, `--json` and `--plot` of the commands that measure."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import msgspec
from rich.console import Console
from rich.table import Table

from hookspecs import ConfigError


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def write(path: Path, data: bytes) -> None:
    with _writing(path):
        path.write_bytes(data)


def check_writable(path: Path) -> None:
    """It leaves no file behind, since the run may yet fail."""
    with _writing(path):
        existed = path.exists()
        path.open("ab").close()
        if not existed:
            path.resolve().unlink()


def to_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def check_outputs(args: argparse.Namespace) -> None:
    """Check the output paths before the measurements, so that no run is wasted."""
    if args.json not in (None, "-"):
        check_writable(Path(args.json))
    if args.plot:
        if args.plot.suffix not in (".png", ".svg"):
            raise ConfigError(f"--plot {args.plot} must end in .png or .svg")
        check_drawing("--plot", args.plot)


def check_drawing(flag: str, path: Path) -> None:
    if not find_spec("matplotlib"):
        raise ConfigError(f"{flag} needs matplotlib: pip install matplotlib")
    check_writable(path)


def show(args: argparse.Namespace, report: object, table: Table) -> None:
    if args.json == "-":
        print(to_json(report).decode(), end="")
    else:
        Console(width=None if sys.stdout.isatty() else 250).print(table)
        if args.json:
            write(Path(args.json), to_json(report))
