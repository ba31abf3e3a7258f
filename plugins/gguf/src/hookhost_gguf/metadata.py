"""Typed access to a header's metadata."""

from typing import Any, TypeVar

import msgspec

from hookhost_gguf.header import Header
from hookspecs import ConfigError

T = TypeVar("T")


class Metadata:
    """The keys under one prefix. It notes which were read, so that none is ignored in silence."""

    def __init__(self, header: Header, prefix: str) -> None:
        self.header, self.prefix = header, prefix
        self.unread = {
            key.removeprefix(f"{prefix}."): value
            for key, value in header.metadata.items()
            if key.startswith(f"{prefix}.")
        }

    def get(self, key: str, kind: type[T], default: T) -> T:
        return self.need(key, kind) if f"{self.prefix}.{key}" in self.header.metadata else default

    def need(self, key: str, kind: type[T]) -> T:
        self.unread.pop(key, None)
        key = f"{self.prefix}.{key}"
        if key not in self.header.metadata:
            raise self.error(f"its metadata lacks {key}")
        try:
            return msgspec.convert(self.header.metadata[key], kind, strict=False)
        except msgspec.ValidationError as error:
            raise self.error(f"{key} is not valid: {error}") from None

    def count(self, key: str, default: int = 0) -> int:
        """A positive number, which may be listed once for each layer."""
        [value, *others] = self.per_layer(key, 1, default)
        if any(other != value for other in others):
            raise self.error(f"{self.prefix}.{key} differs between layers, which is not supported")
        return value

    def per_layer(self, key: str, layers: int, default: int = 0) -> list[int]:
        """At least `layers` positive numbers."""
        if isinstance(self.header.metadata.get(f"{self.prefix}.{key}"), list):
            values = self.need(key, list[int])
        else:
            values = [self.get(key, int, default) if default else self.need(key, int)] * layers
        if len(values) < layers or min(values) < 1:
            raise self.error(f"{self.prefix}.{key} must be positive for every layer")
        return values

    def expect(self, key: str, value: Any) -> None:
        """Refuse any other value."""
        if (found := self.get(key, type(value), value)) != value:
            raise self.unsupported(key, found)

    def unsupported(self, key: str, value: Any) -> ConfigError:
        return self.error(f"{self.prefix}.{key} is {value!r:.60}, which is not supported")

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.header.file}: {problem}")
