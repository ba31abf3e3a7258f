"""Moving KV into and out of the cache.

A plugin has two halves. Its connector, in the engine, decides; its transports, one on each rank,
move the bytes. The host pins the blocks with a lease until all of them have reported.

A disk or a peer can hang, so one connector's leases may pin only half of the cache, or a single
prompt if that is more. Beyond that its exports are skipped, and its loads wait for earlier ones or
are computed instead.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, Protocol

from msgspec import Struct

from hookspecs.scheduling import RequestView


class CacheGroup(Struct, frozen=True):
    """A pool of blocks. A request takes attention blocks as it grows, and one recurrent block."""

    name: str
    kind: Literal["attention", "recurrent"]
    num_blocks: int
    window: int | None = None
    """If its layers see only this many positions, a request frees the blocks before them.

    A lease still holds every block of its tokens. Since API 1.1.
    """


class CacheLayout(Struct, frozen=True):
    tokens_per_block: int
    groups: Sequence[CacheGroup]


class Lease(Struct, frozen=True):
    """Blocks that the host keeps for one transfer, whatever becomes of its request."""

    id: int
    start_token: int
    """A multiple of `tokens_per_block`."""
    end_token: int
    block_ids: Mapping[str, Sequence[int]]
    """By group: the attention blocks of those tokens, or the recurrent state at `end_token`.

    What the last attention block holds from `end_token` on has no meaning, and may change.
    """


class Load(Struct, frozen=True, kw_only=True):
    ticket: bytes
    """Handed to every rank's transport."""
    timeout_seconds: float
    """Then the load has failed. Its blocks stay unused until the transports have reported."""
    required: bool = False
    """Whether a failure ends the request with an error. If not, the host computes the tokens."""


class Export(Struct, frozen=True, kw_only=True):
    ticket: bytes | None = None
    """If given, it is handed to every rank's transport, and the lease lasts until they report."""
    until: Future[None] | None = None
    """If given, the lease also lasts until this is done."""
    extensions: Mapping[str, Any] = {}
    """Fields for the reply."""
    timeout_seconds: float | None = None
    """A promise that the lease ends within this time, whatever a disk or a peer does.

    Until then it does not count against the connector's half of the cache. Since API 1.1.
    """


class KVConnector(Protocol):
    """Called on the engine's thread, so it must not wait for a disk or a network.

    An exception is logged, and counts as no match, a failed load or no export.

    Tell KV apart by the engine's fingerprint and the request's `prefix_digest`. A plugin that
    requires only API 1.0 lacks the latter, so it is never asked about a request with a variant.
    """

    def match(self, request: RequestView) -> int:
        """Once, on arrival: how many of the prompt's first tokens can it load?

        The longest match is loaded if it beats the prefix cache, up to the last token but one.
        Recurrent state cannot be cut, so for a model that has some, a longer match is ignored.
        """

    def load(self, request: RequestView, lease: Lease) -> Load:
        """There is room for the match. The lease leaves out what the prefix cache has.

        The weights may have changed since the match, so compare the fingerprint now.
        """

    def forget(self, request: RequestView, failure: str | None) -> None:
        """Once for each `match`: nothing more will be loaded. `failure` is of its own load."""

    def wants_export(self, request: RequestView) -> bool:
        """Once, on arrival, before `match`."""

    def export(self, request: RequestView, lease: Lease) -> Export | None:
        """The prompt has been computed. The lease holds all of it but the last token.

        An export that fails is logged and counted in `kv_export_failures_total`. The connector is
        not told, so a later load must not rely on it.
        """


class KVTransport(Protocol):
    """Its methods start their work and return at once. Any thread may finish their futures.

    A future is done, with or without an error, only when the blocks will not be touched again.
    Every rank is called in the order in which the connector answered.
    """

    def handshake(self) -> bytes:
        """What the connector should know of this rank. It is asked once, at start-up."""

    def load(self, lease: Lease, ticket: bytes) -> Future[None]: ...

    def export(self, lease: Lease, ticket: bytes) -> Future[None]:
        """Needed only if the connector gives exports a ticket."""
        raise RuntimeError("this transport exports nothing")
