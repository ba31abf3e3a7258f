"""The decode side: the choices of one prompt, which may have only one hold between them."""

from collections.abc import Hashable
from dataclasses import dataclass

REMEMBERED = 4096


@dataclass
class Group:
    reading: int = 0
    left: int = 0


class Readers:
    """Prefill may have run fewer choices than decode does, so none releases before all have read.

    A choice that comes after that finds the prompt in the prefix cache.
    """

    def __init__(self) -> None:
        self._groups: dict[Hashable, Group] = {}
        self._loaded: dict[Hashable, None] = {}

    def join(self, key: Hashable) -> bool:
        """Whether the choice should load."""
        self._groups.setdefault(key, Group()).reading += 1
        return key not in self._loaded

    def leave(self, key: Hashable, failed: bool) -> int:
        """How many holds to release now."""
        group = self._groups.setdefault(key, Group(reading=1))
        group.reading -= 1
        group.left += 1
        if not failed:
            self._loaded[key] = None
            if len(self._loaded) > REMEMBERED:
                del self._loaded[next(iter(self._loaded))]
        return 0 if group.reading else self._groups.pop(key).left
