"""Reads the JSON that people have saved."""

import json
from pathlib import Path
from typing import TypeVar

from hookspecs import ConfigError
from host.validation import convert

T = TypeVar("T")


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not Unicode text; save it as UTF-8") from None


def parse_json(text: str, kind: type[T]) -> T:
    """Raises `ValueError`, with the field or the place at fault."""
    try:
        return convert(json.loads(text), kind, strict=False)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}" if "\n" in text.strip() else f"column {error.colno}"
        raise ValueError(f"not JSON at {place}: {error.msg}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
