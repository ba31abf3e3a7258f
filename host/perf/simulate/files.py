"""Reads the JSON that people have saved."""

import json
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from hookspecs import ConfigError
from hookspecs.validation import convert, suggest
from host.common.keys import normalize_keys

T = TypeVar("T", bound=Struct)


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
        data = json.loads(text, object_pairs_hook=normalize_keys)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}" if "\n" in text.strip() else f"column {error.colno}"
        raise ValueError(f"not JSON at {place}: {error.msg}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    for key in data if isinstance(data, dict) else ():
        if key not in (known := kind.__struct_fields__):
            hint = suggest(key, known) or f"; there are {', '.join(known)}"
            raise ValueError(f"unknown key {key!r}{hint}")
    return convert(data, kind, strict=False)
