"""The engine's half: names blocks, and chooses which to load, save and evict. It does no I/O."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from itertools import islice, takewhile

from msgspec import msgpack

from hookhost_kv_disk.messages import Inventory, Ticket
from hookspecs import Export, Lease, Load, RequestView


class DiskConnector:
    """Its index lists every file that some rank may have, so that the bound holds on all.

    A listed file can be missing or bad. Its load then fails, the host computes the prompt, and
    that prompt's export writes the file again.
    """

    def __init__(
        self,
        fingerprint: Callable[[], str],
        tokens_per_block: int,
        handshakes: Sequence[bytes],
        *,
        limit_bytes: int,
        timeout_seconds: float,
    ) -> None:
        self._fingerprint = fingerprint
        self._block = tokens_per_block
        self._limit_bytes = limit_bytes
        self._timeout_seconds = timeout_seconds
        ranks = [msgpack.decode(handshake, type=Inventory) for handshake in handshakes]
        self._file_bytes = max(rank.file_bytes for rank in ranks)
        self._index: OrderedDict[str, int] = OrderedDict()
        for rank in ranks:
            for key, size in rank.files.items():
                self._index[key] = max(size, self._index.get(key, 0))
        self._used_bytes = sum(self._index.values())

    def match(self, request: RequestView) -> int:
        return self._block * sum(
            1 for _ in takewhile(self._index.__contains__, self._keys(request))
        )

    def load(self, request: RequestView, lease: Lease) -> Load:
        # Keys are made anew, so that after a change of weights they name no old file.
        first, end = lease.start_token // self._block, -(-lease.end_token // self._block)
        ticket = Ticket(list(islice(self._keys(request), first, end)))
        return Load(ticket=msgpack.encode(ticket), timeout_seconds=self._timeout_seconds)

    def forget(self, request: RequestView, failure: str | None) -> None:
        """Nothing is kept for a request."""

    def wants_export(self, request: RequestView) -> bool:
        return len(request.request.prompt_token_ids) > self._block

    def export(self, request: RequestView, lease: Lease) -> Export:
        blocks = min(lease.end_token // self._block, self._limit_bytes // self._file_bytes)
        ticket = Ticket(list(islice(self._keys(request), blocks)))
        # A block is of no use without those before it, so a prompt's end is evicted first.
        for key in reversed(ticket.keys):
            self._used_bytes += self._file_bytes - self._index.pop(key, 0)
            self._index[key] = self._file_bytes
        while self._used_bytes > self._limit_bytes:
            key, size = self._index.popitem(last=False)
            self._used_bytes -= size
            ticket.evict.append(key)
        return Export(ticket=msgpack.encode(ticket))

    def _keys(self, view: RequestView) -> Iterator[str]:
        """For each full block of the prompt, a digest of all that decides its bytes."""
        tokens = view.request.prompt_token_ids
        digest = sha256(msgpack.encode([self._fingerprint(), view.request.cache_salt]))
        for end in range(self._block, len(tokens) + 1, self._block):
            if view.request.variant:
                digest.update(view.prefix_digest(end))
            else:  # That would do here too, but folders hold files under these names already.
                digest.update(msgpack.encode(list(tokens[end - self._block : end])))
            yield digest.hexdigest()
