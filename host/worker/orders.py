"""The messages to and from each rank's worker. They hold no tensors."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

from hookspecs import Lease

PATIENCE_SECONDS = 600
"""How long a rank waits for another that is alive but unresponsive."""


class RankLost(Exception):
    """Another rank is gone or silent, so the engine cannot go on."""


@dataclass(frozen=True)
class Meeting:
    """Where the ranks find torch.distributed's store."""

    store_host: str
    store_port: int
    own_address: str
    listener: socket.socket | None = None
    """Rank 0 serves the store on it."""


@dataclass(frozen=True)
class Place:
    rank: int = 0
    world_size: int = 1
    local_ranks: int = 1
    """How many share this machine."""
    meeting: Meeting | None = None

    @property
    def local_rank(self) -> int:
        return self.rank % self.local_ranks


class Tagged(Struct, frozen=True, tag=True, array_like=True):
    pass


class MediaInputs(Struct, frozen=True, array_like=True):
    """What media add to a pass. `PagedBatch` describes each."""

    rows: Sequence[int]
    embeddings: bytes
    """float32. Only rank 0 encodes."""
    ahead: Sequence[int]
    axes: Sequence[Sequence[int]]


class Pass(Tagged, frozen=True):
    """One forward pass. Only rank 0 samples, so the others need no more of a step than this."""

    token_ids: Sequence[int]
    """With none, each sequence's one row is that of the last token of its recurrent state."""
    spans: Sequence[tuple[int, int]]
    """For each sequence, its first position and its number of tokens."""
    block_ids: Sequence[Sequence[Sequence[int]]]
    """For each sequence, a table for each cache group."""
    wanted: Sequence[Sequence[int]]
    """The rows whose logits are needed, in the portions that are computed at once."""
    histories: Sequence[Sequence[int]] = ()
    """For each sequence, as many of the tokens before its span as the model's tables look at."""
    saves: Sequence[tuple[int, int]] = ()
    """The rows after which the recurrent state is also written to another block, and that block."""
    variants: Sequence[bytes | None] = ()
    """For each sequence, its variant's digest. It is empty if none has one."""
    every_row: bool = False
    """Whether a pooler reads more than a sequence's last row."""
    token_types: Sequence[int] = ()
    """For an encoder, each token's."""
    media: MediaInputs | None = None


class Copy(Tagged, frozen=True):
    """Copy one block of a cache group over another."""

    group: int
    source: int
    target: int


class Drop(Tagged, frozen=True):
    """Free a variant that has neither a name nor a request any more."""

    digest: bytes


class Invoke(Tagged, frozen=True):
    """Call what a plugin exposed, and answer with an `Outcome`."""

    name: str
    arguments: dict[str, Any]
    timeout: float


class Outcome(Tagged, frozen=True):
    value: Any = None
    error: str | None = None
    status: int = 200
    loads: Sequence[str] = ()
    """The weights that the call wants loaded."""
    variants: dict[str, bytes | None] = {}
    """The names that it wants to give to a variant, with its digest, or to remove."""


class Settle(Tagged, frozen=True):
    """Load the weights that the last call asked for, or drop them. Answer with a `State`."""

    load: bool


class State(Tagged, frozen=True):
    digest: str
    """Of all on this rank that decides the bits of its KV."""
    unsharded_digest: str
    """The same, but of the whole tensors that its slices came from."""
    handshakes: dict[str, bytes]
    """Of each plugin's KV transport."""
    variants: dict[str, bytes]
    """Each one's digest, by its name."""


class Transfer(Tagged, frozen=True):
    """Start a transport's work. A `Report` follows when it has ended."""

    owner: str
    kind: Literal["load", "export"]
    lease: Lease
    ticket: bytes


class Report(Tagged, frozen=True):
    lease_id: int
    error: str | None


Order = Pass | Copy | Drop | Invoke | Settle
Answer = Outcome | State
