"""Allocates sequences' blocks in every cache group, and finds their cached prefixes."""

import math
from collections import abc

from hookspecs import CacheLayout
from host.engine.blocks import BlockPool
from host.engine.sequence import Sequence


class KVCache:
    """For a model whose groups are all paged. `RecurrentCache` extends it to the others."""

    def __init__(self, layout: CacheLayout, prefix_caching: bool) -> None:
        self.layout = layout
        self.reuses_prefixes = prefix_caching
        self.pools = [BlockPool(group.num_blocks) for group in layout.groups]
        self._paged = {
            index: pool
            for index, pool in enumerate(self.pools)
            if layout.groups[index].kind == "attention"
        }
        self._any_paged = min(self._paged)  # A sequence's paged tables are all equally long.
        self._block_size = layout.tokens_per_block

    @property
    def usage(self) -> float:
        return max(1 - pool.num_free / pool.size for pool in self.pools)

    def cached_tokens(self, sequence: Sequence) -> int:
        """The length of its prefix cache hit, if it were admitted now."""
        return self._paged_tokens(sequence, sequence.reusable_tokens)

    def repeats(self, waiting: abc.Iterable[Sequence]) -> abc.Iterator[Sequence]:
        """The waiting sequences whose whole prompt is cached, so that they only need sampling."""
        return iter(())

    def fits(self, *sequences: Sequence) -> bool:
        """Whether all of these could be admitted together."""
        each = (self._needs(sequence, self.cached_tokens(sequence)) for sequence in sequences)
        return all(
            pool.can_take(sum(new for new, _ in needs), [id for _, hit in needs for id in hit])
            for pool, *needs in zip(self.pools, *each, strict=True)
        )

    def admit(self, sequence: Sequence) -> None:
        """Reserve blocks for all of its tokens, so that a prefill never runs out half-way."""
        self._take(sequence, self.cached_tokens(sequence))

    def admit_for_load(self, sequence: Sequence, end: int) -> None:
        """Like `admit`, for a sequence whose uncached tokens up to `end` a connector will load."""
        self._take(sequence, self._paged_tokens(sequence, end))

    def loadable(self, sequence: Sequence, offered: int) -> int:
        """How much of a connector's match it can use."""
        return min(offered, sequence.reusable_tokens)

    def grow(self, sequence: Sequence, ahead: int = 0) -> bool:
        """Allocate a block for its newest token, or one `ahead` of it. False if none is free."""
        room = len(sequence.block_ids[self._any_paged]) * self._block_size
        if room >= len(sequence.tokens) + ahead:
            return True
        if not all(pool.can_take(1) for pool in self._paged.values()):
            return False
        for group, pool in self._paged.items():
            sequence.block_ids[group] += pool.take(1)
        return True

    def stride(self, sequence: Sequence, count: int) -> int:
        """How many of its next `count` tokens one forward pass may compute."""
        return count

    def reserve_saves(self, sequence: Sequence, count: int) -> abc.Sequence[tuple[int, int]]:
        """The `Chunk.saves` of a pass over its next `count` tokens. `publish` caches them."""
        return ()

    def next_block(self, sequence: Sequence) -> bytes | None:
        """The hash of the first block that it must compute, if another could share that block."""
        limit = sequence.reusable_tokens
        done = sequence.computed if sequence.block_ids else self._paged_tokens(sequence, limit)
        hashes, index = self._hashes(sequence, limit), done // self._block_size
        return hashes[index] if index < len(hashes) else None

    def publish(self, sequence: Sequence, count: int, loaded: bool = False) -> None:
        """Add the blocks that its last `count` computed or `loaded` tokens filled to the cache."""
        size = self._block_size
        if self.reuses_prefixes and count > sequence.computed % size:
            for index in range((sequence.computed - count) // size, sequence.computed // size):
                for group, pool in self._paged.items():
                    pool.publish(
                        sequence.block_ids[group][index], sequence.block_hashes(size)[index]
                    )

    def release(self, sequence: Sequence) -> None:
        for pool, table in zip(self.pools, sequence.block_ids, strict=True):
            pool.release(table)
        sequence.block_ids = []
        sequence.computed = 0

    def pin(self, sequence: Sequence, start: int, end: int) -> dict[str, list[int]]:
        """Pin its blocks for these tokens under a lease, and return them by group."""
        span = slice(start // self._block_size, math.ceil(end / self._block_size))
        return {
            self.layout.groups[group].name: pool.take(0, sequence.block_ids[group][span])
            for group, pool in self._paged.items()
        }

    def unpin(self, block_ids: abc.Mapping[str, abc.Sequence[int]]) -> None:
        for group, pool in zip(self.layout.groups, self.pools, strict=True):
            pool.release(block_ids[group.name])

    def favour(self, sequence: Sequence) -> list[bytes]:
        """Evict its prefix last, until `unfavour` gets the hashes back."""
        hashes = self._worth_keeping(sequence) if self.reuses_prefixes else []
        for pool in self.pools:
            pool.favour(hashes)
        return hashes

    def unfavour(self, hashes: list[bytes]) -> None:
        for pool in self.pools:
            pool.unfavour(hashes)

    def favoured_tokens(self) -> int:
        return min(pool.num_favoured for pool in self._paged.values()) * self._block_size

    def forget_prefixes(self) -> None:
        for pool in self.pools:
            pool.forget()

    def _worth_keeping(self, sequence: Sequence) -> list[bytes]:
        return sequence.block_hashes(self._block_size)

    def _hashes(self, sequence: Sequence, tokens: int) -> list[bytes]:
        size = self._block_size
        return sequence.block_hashes(size)[: tokens // size] if self.reuses_prefixes else []

    def _paged_tokens(self, sequence: Sequence, limit: int) -> int:
        """The longest prefix of whole blocks that every paged group has."""
        hashes = self._hashes(sequence, limit)
        return min(len(pool.find(hashes)) for pool in self._paged.values()) * self._block_size

    def _needs(self, sequence: Sequence, hit: int) -> list[tuple[int, list[int]]]:
        """For each group: the number of new blocks, and the cached ones."""
        hashes = self._hashes(sequence, hit)
        new = math.ceil(len(sequence.tokens) / self._block_size) - len(hashes)
        return [
            (new, pool.find(hashes)) if group in self._paged else (self._states(sequence), [])
            for group, pool in enumerate(self.pools)
        ]

    def _states(self, sequence: Sequence) -> int:
        """The recurrent blocks that it needs."""
        return 0

    def _take(self, sequence: Sequence, hit: int) -> None:
        needs = zip(self.pools, self._needs(sequence, hit), strict=True)
        sequence.block_ids = [pool.take(*need) for pool, need in needs]
        sequence.computed = hit
