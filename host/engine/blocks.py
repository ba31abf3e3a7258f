"""A pool of reference-counted KV blocks. Unused blocks stay cached until they are evicted."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._users = [0] * size
        # A stack, so that pages that are already resident are reused first.
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Cached but unused, oldest first.
        self._spared: OrderedDict[int, None] = OrderedDict()  # The same, but evicted last.
        self._favoured: Counter[bytes] = Counter()
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle) + len(self._spared)

    @property
    def num_spare(self) -> int:
        """How many can be taken without evicting a favoured one."""
        return len(self._blank) + len(self._idle)

    @property
    def num_favoured(self) -> int:
        """Another thread may read it."""
        return sum(digest in self._by_hash for digest in list(self._favoured))

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix."""
        found = []
        for digest in hashes:
            if digest not in self._by_hash:
                break
            found.append(self._by_hash[digest])
        return found

    def can_take(self, count: int, cached: Sequence[int] = ()) -> bool:
        return count + sum(not self._users[block] for block in cached) <= self.num_free

    def take(self, count: int, cached: Sequence[int] = ()) -> list[int]:
        """Reference the `cached` blocks, and allocate `count` new ones after them."""
        for block in cached:
            self._unshelve(block)
        taken = [
            *cached,
            *(self._blank.pop() if self._blank else self._evict() for _ in range(count)),
        ]
        for block in taken:
            self._users[block] += 1
        return taken

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # A sequence's end is the part least likely to be shared.
            if not self._users[block]:
                raise RuntimeError(f"block {block} was freed twice")
            self._users[block] -= 1
            if self._users[block]:
                continue
            if block in self._hash_of:
                self._shelve(block)
            else:
                self._blank.append(block)

    def publish(self, block: int, digest: bytes) -> None:
        """Add a full block to the prefix cache, unless one with the same content is in use.

        It replaces an unused one, which might be evicted while this one's sequence still runs.
        """
        if (old := self._by_hash.get(digest)) is not None:
            if self._users[old]:
                return
            self._unshelve(old)
            del self._hash_of[old]
            self._blank.append(old)
        self._by_hash[digest] = block
        self._hash_of[block] = digest

    def favour(self, hashes: Sequence[bytes]) -> None:
        """Evict these blocks last. Calls are counted, and each is undone by one `unfavour`."""
        self._favoured.update(hashes)
        self._reshelve(hashes, self._idle)

    def unfavour(self, hashes: Sequence[bytes]) -> None:
        self._favoured.subtract(hashes)
        ended = [digest for digest in hashes if not self._favoured[digest]]
        for digest in ended:
            del self._favoured[digest]
        self._reshelve(ended, self._spared)

    def forget(self) -> None:
        self._blank += [*self._idle, *self._spared]
        for table in (self._idle, self._spared, self._by_hash, self._hash_of):
            table.clear()

    def _shelve(self, block: int) -> None:
        (self._spared if self._hash_of[block] in self._favoured else self._idle)[block] = None

    def _unshelve(self, block: int) -> None:
        self._idle.pop(block, None)
        self._spared.pop(block, None)

    def _reshelve(self, hashes: Sequence[bytes], shelf: OrderedDict[int, None]) -> None:
        for digest in reversed(hashes):
            if (block := self._by_hash.get(digest)) is not None and block in shelf:
                del shelf[block]
                self._shelve(block)

    def _evict(self) -> int:
        block, _ = (self._idle or self._spared).popitem(last=False)
        del self._by_hash[self._hash_of.pop(block)]
        return block
