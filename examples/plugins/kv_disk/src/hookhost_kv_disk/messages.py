"""What the connector and its transports tell each other, as MessagePack."""

from msgspec import Struct


class Inventory(Struct):
    """A rank's handshake."""

    file_bytes: int
    """The size of a file that it writes."""
    files: dict[str, int]
    """The sizes of those that it found, by key, the least recently used first."""


class Ticket(Struct):
    keys: list[str]
    """Of the lease's first blocks, in order."""
    evict: list[str] = []
