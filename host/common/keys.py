"""Names as people type them, in which `-` and `_` are the same."""

from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def normalize(name: str) -> str:
    return name.strip().replace("-", "_")


def normalize_keys(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Raises `ValueError` for a key that appears twice, in either spelling."""
    found = {}
    for key, value in pairs:
        if normalize(key) in found:
            raise ValueError(f"{key} is given twice")
        found[normalize(key)] = value
    return found
