"""The messages of the side channel, and those between this plugin's two halves."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from hookhost_kv_nixl.options import Address
from hookspecs import Shard


class Message(Struct, frozen=True, tag=True):
    pass


class Region(Struct, frozen=True):
    """One cache group's memory."""

    address: int
    block_bytes: int
    gpu: int | None
    shard: Shard


class Endpoint(Struct, frozen=True):
    """What is needed to read one rank's cache."""

    agent: str
    metadata: bytes
    regions: Mapping[str, Region]


class Claim(Message, frozen=True):
    """Before a read: is this prompt's KV held, under this fingerprint? Gets a `Grant`."""

    engine_id: str
    token: str
    prompt: bytes
    unsharded_fingerprint: str


class Grant(Message, frozen=True):
    hold: int
    block_ids: Mapping[str, Sequence[int]]
    endpoints: Sequence[Endpoint]


class Confirm(Message, frozen=True):
    """After a read: were the blocks held all the while? A read of reused blocks succeeds too."""

    engine_id: str
    token: str
    hold: int


class Confirmed(Message, frozen=True):
    pass


class Denial(Message, frozen=True):
    reason: str


class Renew(Message, frozen=True):
    """A heartbeat. It has no answer."""

    tokens: Sequence[str]


class Release(Message, frozen=True):
    """End one hold of a lease, or with no prompt all of them. It has no answer."""

    token: str
    prompt: bytes | None


Question = Claim | Confirm | Renew | Release
Answer = Grant | Confirmed | Denial


class Ticket(Struct, frozen=True):
    """What a connector tells its transports to load."""

    peer: Address
    claim: Claim
