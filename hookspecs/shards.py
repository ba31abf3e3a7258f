"""How the ranks share out a cache group's blocks. Since API 1.1.

With this, a transport can move KV between servers that have different numbers of ranks.
"""

from typing import NamedTuple


class Strip(NamedTuple):
    """Rows in a block that the ranks split, in bytes. A whole row is the shards' rows, in order."""

    offset: int
    rows: int
    stride: int
    """From the start of one row to that of the next."""
    width: int


class Shard(NamedTuple):
    """One rank's part of each block of a group. Ranks with one `number` hold the same bytes."""

    number: int
    total: int
    """How many different shards there are. It is 1 if every rank holds whole blocks."""
    strips: tuple[Strip, ...]
    """All in a block that has a meaning. Without any, a block can only be copied as it is."""
