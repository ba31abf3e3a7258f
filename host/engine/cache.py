"""Gives sequences their blocks in every cache group, and finds their cached prefixes."""

import math
from collections import abc

from hookspecs import CacheLayout
from host.engine.blocks import BlockPool
from host.engine.sequence import Sequence


class KVCache:
    def __init__(self, layout: CacheLayout, prefix_caching: bool) -> None:
        self.pools = [BlockPool(group.num_blocks) for group in layout.groups]
        self.layout = layout
        self._paged = [group.kind == "attention" for group in layout.groups]
        self._block_size = layout.tokens_per_block
        # Recurrent state cannot be rewound to the end of a shared prefix.
        self.reuses_prefixes = prefix_caching and all(self._paged)

    @property
    def usage(self) -> float:
        return max(1 - pool.num_free / pool.size for pool in self.pools)

    def fits(self, sequence: Sequence) -> bool:
        return all(pool.can_take(new, cached) for pool, new, cached in self._needs(sequence))

    def admit(self, sequence: Sequence) -> None:
        """Reserve blocks for all of its tokens, so that a prefill never runs out half-way."""
        needs = self._needs(sequence)
        sequence.block_ids = [pool.take(new, cached) for pool, new, cached in needs]
        sequence.computed = len(needs[0][2]) * self._block_size

    def grow(self, sequence: Sequence) -> bool:
        """Make room for its newest token, if there is any."""
        short = [
            (pool, table)
            for pool, paged, table in zip(self.pools, self._paged, sequence.block_ids, strict=True)
            if paged and len(table) * self._block_size < len(sequence.tokens)
        ]
        if not all(pool.can_take(1) for pool, _ in short):
            return False
        for pool, table in short:
            table += pool.take(1)
        return True

    def cached_tokens(self, sequence: Sequence) -> int:
        return len(self._find(sequence)[0]) * self._block_size

    def loadable(self, sequence: Sequence, offered: int) -> int:
        """How much of a connector's match it can use."""
        usable = min(offered, sequence.reusable_tokens)
        return usable if usable == offered or all(self._paged) else 0

    def pin(
        self, start: int, end: int, tables: abc.Sequence[abc.Sequence[int]]
    ) -> dict[str, list[int]]:
        """Hold the blocks of these tokens for a lease, and return them by group."""
        span = slice(start // self._block_size, math.ceil(end / self._block_size))
        return {
            group.name: pool.take(0, table[span] if group.kind == "attention" else table)
            for group, pool, table in zip(self.layout.groups, self.pools, tables, strict=True)
        }

    def unpin(self, block_ids: abc.Mapping[str, abc.Sequence[int]]) -> None:
        for group, pool in zip(self.layout.groups, self.pools, strict=True):
            pool.release(block_ids[group.name])

    def next_block(self, sequence: Sequence) -> bytes | None:
        """The hash of the first block that it must compute, if another could share that block."""
        hashes = self._reusable_hashes(sequence)
        running = bool(sequence.block_ids)
        index = sequence.computed // self._block_size if running else len(self._find(sequence)[0])
        return hashes[index] if index < len(hashes) else None

    def publish(self, sequence: Sequence, count: int) -> None:
        """Offer the blocks that its last `count` computed tokens have filled."""
        size = self._block_size
        if self.reuses_prefixes:
            for index in range((sequence.computed - count) // size, sequence.computed // size):
                for pool, table in zip(self.pools, sequence.block_ids, strict=True):
                    pool.publish(table[index], sequence.block_hashes(size)[index])

    def release(self, sequence: Sequence) -> None:
        for pool, table in zip(self.pools, sequence.block_ids, strict=True):
            pool.release(table)
        sequence.block_ids = []
        sequence.computed = 0

    def favour(self, sequence: Sequence) -> list[bytes]:
        """Evict its prefix last, until `unfavour` gets the hashes back."""
        hashes = sequence.block_hashes(self._block_size) if self.reuses_prefixes else []
        for pool in self.pools:
            pool.favour(hashes)
        return hashes

    def unfavour(self, hashes: list[bytes]) -> None:
        for pool in self.pools:
            pool.unfavour(hashes)

    def favoured_tokens(self) -> int:
        return self.pools[0].num_favoured * self._block_size

    def forget_prefixes(self) -> None:
        for pool in self.pools:
            pool.forget()

    def _reusable_hashes(self, sequence: Sequence) -> list[bytes]:
        if not self.reuses_prefixes:
            return []
        size = self._block_size
        return sequence.block_hashes(size)[: sequence.reusable_tokens // size]

    def _find(self, sequence: Sequence) -> list[list[int]]:
        """Each group's blocks for the longest prefix that all groups have."""
        hashes = self._reusable_hashes(sequence)
        found = [pool.find(hashes) for pool in self.pools]
        return [blocks[: min(map(len, found))] for blocks in found]

    def _needs(self, sequence: Sequence) -> list[tuple[BlockPool, int, list[int]]]:
        """For each group: its pool, the number of new blocks, and the cached ones."""
        total = math.ceil(len(sequence.tokens) / self._block_size)
        return [
            (pool, total - len(cached) if paged else 1, cached)
            for pool, paged, cached in zip(
                self.pools, self._paged, self._find(sequence), strict=True
            )
        ]
