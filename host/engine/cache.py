"""Allocates sequences' blocks in every cache group, and finds their cached prefixes.

In a group with a sliding window, a sequence frees the blocks that have left the window. They stay
cached like any others, and a prefix is a hit if the window at its end is cached.
"""

import math
from collections import abc
from itertools import chain

from hookspecs import CacheLayout, Config
from host.engine.blocks import BlockPool
from host.engine.sequence import Sequence

FREED = 0
"""A table's entry before the window. Workers check that it is a block's id, but do not use it."""


class KVCache:
    """For a model whose groups are all paged. `RecurrentCache` extends it to the others."""

    def __init__(self, layout: CacheLayout, config: Config) -> None:
        self.layout = layout
        self.reuses_prefixes = config.enable_prefix_caching
        self.pools = [BlockPool(group.num_blocks) for group in layout.groups]
        self._paged = {
            index: pool
            for index, pool in enumerate(self.pools)
            if layout.groups[index].kind == "attention"
        }
        self._block_size = size = layout.tokens_per_block
        self._step_blocks = math.ceil(config.max_num_batched_tokens / size)
        self._windows = {  # How many blocks before its own a token may read.
            index: math.ceil(window / size)
            for index in self._paged
            if (window := layout.groups[index].window)
        }
        self.slides = bool(self._windows)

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
        """Reserve blocks for all of its tokens, or in a sliding group, for a window and a step."""
        self._take(sequence, self.cached_tokens(sequence))

    def admit_for_load(self, sequence: Sequence, end: int) -> None:
        """Like `admit`, for a sequence whose uncached tokens up to `end` a connector will load."""
        self._take(sequence, self._paged_tokens(sequence, end))

    def loadable(self, sequence: Sequence, offered: int) -> int:
        """How much of a connector's match it can use."""
        return min(offered, sequence.reusable_tokens)

    def grow(self, sequence: Sequence, count: int) -> int:
        """Allocate blocks for its next `count` tokens. Returns how many of those have room."""
        size, end = self._block_size, sequence.computed + count
        for group, pool in self._paged.items():
            if len(table := sequence.block_ids[group]) * size < end:
                table += pool.take(min(math.ceil(end / size) - len(table), pool.num_free))
                end = min(end, len(table) * size)
        return end - sequence.computed

    def grow_for_drafts(self, sequence: Sequence, count: int) -> int:
        """For how many of `count` drafts after its next token there are blocks to spare."""
        return self.grow(sequence, 1 + count) - 1

    def settle(self, sequence: Sequence) -> None:
        """All that was accepted of its drafts has been published."""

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
        if self.slides:
            self.slide(sequence)

    def slide(self, sequence: Sequence) -> None:
        """Free the blocks that have left its windows, unless an export still needs them."""
        index = sequence.computed // self._block_size
        if index == sequence.slid or sequence.exporters:
            return
        for group in self._windows:
            table = sequence.block_ids[group]
            passed = slice(self._first(group, sequence.slid), self._first(group, index))
            self.pools[group].release(table[passed])
            table[passed] = [FREED] * (passed.stop - passed.start)
        sequence.slid = index

    def release(self, sequence: Sequence) -> None:
        for group, table in enumerate(sequence.block_ids):
            self.pools[group].release(table[self._first(group, sequence.slid) :])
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

    def favour(self, sequence: Sequence) -> list[list[bytes]]:
        """Evict its prefix last, until `unfavour` gets each group's hashes back."""
        favoured = []
        for group, pool in enumerate(self.pools):
            favoured.append(self._worth_keeping(sequence, group) if self.reuses_prefixes else [])
            pool.favour(favoured[-1])
        return favoured

    def unfavour(self, favoured: list[list[bytes]]) -> None:
        for pool, hashes in zip(self.pools, favoured, strict=True):
            pool.unfavour(hashes)

    def favoured_tokens(self) -> int:
        return max(pool.num_favoured for pool in self._paged.values()) * self._block_size

    def forget_prefixes(self) -> None:
        for pool in self.pools:
            pool.forget()

    def _first(self, group: int, index: int) -> int:
        """The index of the first block that a token in the block at `index` may read."""
        return max(index - self._windows.get(group, index), 0)

    def _worth_keeping(self, sequence: Sequence, group: int) -> list[bytes]:
        """The blocks that its session's next turn is likely to read, or to export."""
        size = self._block_size
        hashes = sequence.block_hashes(size)
        if group not in self._windows or sequence.exporters or sequence.exported:
            return hashes[:]  # The sequence's own list grows.
        prompt, reply = (
            self._paged_tokens(sequence, end) // size
            for end in (sequence.prompt_length, len(sequence.tokens) - 1)
        )
        # A chat template may drop the reply's reasoning, and the prompt's last few tokens with it.
        windows = (
            hashes[self._first(group, prompt - 1) : prompt],
            hashes[self._first(group, reply) : reply],
        )
        return list(dict.fromkeys(chain(*windows)))

    def _hashes(self, sequence: Sequence, tokens: int) -> list[bytes]:
        size = self._block_size
        return sequence.block_hashes(size)[: tokens // size] if self.reuses_prefixes else []

    def _paged_tokens(self, sequence: Sequence, limit: int) -> int:
        """The longest prefix of whole blocks of which every paged group has what it needs."""
        hashes = self._hashes(sequence, limit)
        windows = {} if sequence.exporters else self._windows
        whole = (pool for group, pool in self._paged.items() if group not in windows)
        end = min((len(pool.find(hashes)) for pool in whole), default=len(hashes))

        def first_gap(group: int) -> int:
            first = self._first(group, end)
            return first + len(self.pools[group].find(hashes[first:end]))

        while (gap := min(map(first_gap, windows), default=end)) < end:
            end = gap  # The prefixes in between have this gap in their windows too.
        return end * self._block_size

    def _needs(self, sequence: Sequence, hit: int) -> list[tuple[int, list[int]]]:
        """For each group: the number of new blocks, and the cached ones."""
        hashes = self._hashes(sequence, hit)
        leased = sequence.exporters or sequence.awaits_load
        needs: list[tuple[int, list[int]]] = [(self._states(sequence), [])] * len(self.pools)
        for group, pool in self._paged.items():
            first = 0 if sequence.exporters else self._first(group, len(hashes))
            end = math.ceil(len(sequence.tokens) / self._block_size)
            if group in self._windows and not leased:
                end = min(end, first + min(self._windows[group] + self._step_blocks, pool.size))
            needs[group] = end - len(hashes), pool.find(hashes[first:])
        return needs

    def _states(self, sequence: Sequence) -> int:
        """The recurrent blocks that it needs."""
        return 0

    def _take(self, sequence: Sequence, hit: int) -> None:
        sequence.slid = 0 if sequence.exporters else hit // self._block_size
        sequence.block_ids = [
            [FREED] * self._first(group, sequence.slid) + self.pools[group].take(*need)
            for group, need in enumerate(self._needs(sequence, hit))
        ]
        sequence.computed = hit
