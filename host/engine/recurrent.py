"""The cache of a model with recurrent state, which cannot be rewound to the end of a shared prefix.

A checkpoint is a copy of the state at one position, cached under the digest of the tokens before
it. Within a block, it comes with a copy of that unfinished block in each paged group.

A forward pass writes the checkpoints at block edges as it goes. Only those at a prompt's end stop
the pass, to be copied.
"""

from collections import abc

from hookspecs import CacheLayout, Config
from host.engine.cache import KVCache
from host.engine.sequence import Sequence
from host.worker.orders import Copy

CHECKPOINTS_PER_DOUBLING = 8
CLOSEST_BLOCKS = 2


class RecurrentCache(KVCache):
    """A sequence's recurrent table holds its live state, and then the one that it will export."""

    def __init__(
        self, layout: CacheLayout, config: Config, copy: abc.Callable[[Copy], object]
    ) -> None:
        """`copy` takes effect before any later step or copy."""
        super().__init__(layout, config)
        [self._group] = set(range(len(self.pools))) - self._paged.keys()
        self._copy = copy
        self._forks: dict[Sequence, int] = {}  # Where each prompt diverges from a cached prefix.
        self._saves: dict[Sequence, list[tuple[int, int]]] = {}  # Of the pass that is running.
        self._drafted: dict[Sequence, dict[int, int]] = {}
        """While drafts are verified: the block of the state at each position that may be kept."""
        self._saveable: set[Sequence] = set()  # Their states are the result of a forward pass.

    def cached_tokens(self, sequence: Sequence) -> int:
        if self._is_repeat(sequence):
            return sequence.prompt_length
        limit, size = sequence.reusable_tokens, self._block_size
        paged = self._paged_tokens(sequence, limit)
        # Try every position near the end of the cached blocks, and before that only block edges.
        near = range(min(paged + size - 1, limit), max(paged - size, 0), -1)
        positions = [*near, *range(paged - size, 0, -size)] if self.reuses_prefixes else []
        return next((at for at in positions if self._resumes(sequence, at)), 0)

    def repeats(self, waiting: abc.Iterable[Sequence]) -> abc.Iterator[Sequence]:
        return filter(self._is_repeat, waiting)

    def admit(self, sequence: Sequence) -> None:
        hit = self.cached_tokens(sequence)
        self._forks[sequence] = self._paged_tokens(sequence, sequence.reusable_tokens)
        sources = self._checkpoint(sequence, hit) if hit else {}
        for group, block in sources.items():
            self.pools[group].release(self.pools[group].take(0, [block]))  # It is in use again.
        self._take(sequence, hit)  # This may evict a source, but nothing has written to it yet.
        for group, block in sources.items():
            self._copy(Copy(group, block, self._live(sequence, group)))
        self._set_export_aside(sequence)

    def loadable(self, sequence: Sequence, offered: int) -> int:
        return offered if offered <= sequence.reusable_tokens else 0

    def grow_for_drafts(self, sequence: Sequence, count: int) -> int:
        """A state cannot be rewound, so each row but the last leaves one in a block of its own."""
        pool = self.pools[self._group]
        if count := super().grow_for_drafts(sequence, min(count, pool.num_spare)):
            blocks = [*pool.take(count), self._live(sequence, self._group)]
            self._drafted[sequence] = dict(enumerate(blocks, sequence.computed + 1))
        return count

    def settle(self, sequence: Sequence) -> None:
        if states := self._drafted.pop(sequence, None):
            live = self._live(sequence, self._group)
            self.pools[self._group].release([block for block in states.values() if block != live])

    def stride(self, sequence: Sequence, count: int) -> int:
        cuts = (stop for stop in self._prompt_stops(sequence) if stop > sequence.computed)
        return min([count, *(stop - sequence.computed for stop in cuts)])

    def reserve_saves(self, sequence: Sequence, count: int) -> abc.Sequence[tuple[int, int]]:
        if states := self._drafted.get(sequence):
            return list(states.items())[:-1]
        pool, size, end = self.pools[self._group], self._block_size, sequence.computed + count
        edges = range(end - end % size, sequence.computed, -size)  # The last are worth the most.
        stops = [
            at
            for at in edges
            if self._is_stop(sequence, at) and not pool.find([sequence.digest(at, size)])
        ][: pool.num_spare]
        self._saves[sequence] = saves = list(zip(stops, pool.take(len(stops)), strict=True))
        return saves

    def publish(self, sequence: Sequence, count: int, loaded: bool = False) -> None:
        if states := self._drafted.get(sequence):
            sequence.block_ids[self._group][0] = states[sequence.computed]
        super().publish(sequence, count)
        self._set_export_aside(sequence)
        if loaded:  # A checkpoint also needs the last hidden row, which connectors do not bring.
            return
        self._saveable.add(sequence)
        for position, block in self._saves.get(sequence, ()):
            self.pools[self._group].publish(block, sequence.digest(position, self._block_size))
        self._release_saves(sequence)
        if self._is_stop(sequence, sequence.computed):
            self._save(sequence, copied=True)

    def release(self, sequence: Sequence) -> None:
        self._release_saves(sequence)
        self.settle(sequence)
        if sequence in self._saveable:
            self._save(sequence, copied=False)
        self._saveable.discard(sequence)
        self._forks.pop(sequence, None)
        super().release(sequence)

    def pin(self, sequence: Sequence, start: int, end: int) -> dict[str, list[int]]:
        table, pool = sequence.block_ids[self._group], self.pools[self._group]
        state = table[-1] if sequence.computed > end else table[0]
        name = self.layout.groups[self._group].name
        return super().pin(sequence, start, end) | {name: pool.take(0, [state])}

    def _worth_keeping(self, sequence: Sequence, group: int) -> list[bytes]:
        ends = sequence.prompt_length, len(sequence.tokens) - 1
        digests = (sequence.digest(end, self._block_size) for end in ends if end)
        return list(dict.fromkeys([*super()._worth_keeping(sequence, group), *digests]))

    def _states(self, sequence: Sequence) -> int:
        return 2 if sequence.exporters else 1

    def _is_repeat(self, sequence: Sequence) -> bool:
        length = sequence.prompt_length
        return (
            self.reuses_prefixes
            and not (sequence.block_ids or sequence.exporters)
            and sequence.reusable_tokens == length - 1
            and self._resumes(sequence, length)
        )

    def _resumes(self, sequence: Sequence, position: int) -> bool:
        """Whether the cache has a checkpoint there, and the blocks that the next token reads."""
        return (
            bool(self._checkpoint(sequence, position))
            and self._paged_tokens(sequence, position) + self._block_size > position
        )

    def _groups_at(self, position: int) -> list[int]:
        """The groups in which a checkpoint at this position has a block of its own."""
        return [self._group, *(self._paged if position % self._block_size else ())]

    def _live(self, sequence: Sequence, group: int) -> int:
        """The block that its next token goes to."""
        index = 0 if group == self._group else sequence.computed // self._block_size
        return sequence.block_ids[group][index]

    def _checkpoint(self, sequence: Sequence, position: int) -> dict[int, int]:
        """Its block in each group, or nothing unless all of them are cached."""
        digest, found = sequence.digest(position, self._block_size), {}
        for group in self._groups_at(position):
            if not (blocks := self.pools[group].find([digest])):
                return {}
            found[group] = blocks[0]
        return found

    def _prompt_stops(self, sequence: Sequence) -> list[int]:
        """Where the state is copied, for an export and as a checkpoint."""
        end = sequence.prompt_length
        return [end - 1] * bool(sequence.exporters) + [end] * self.reuses_prefixes

    def _is_stop(self, sequence: Sequence, position: int) -> bool:
        """Whether a checkpoint belongs there. They get sparser, so a long prompt evicts few."""
        doubling = 2 ** (position - 1).bit_length() // 2
        spacing = max(CLOSEST_BLOCKS * self._block_size, doubling // CHECKPOINTS_PER_DOUBLING)
        return self.reuses_prefixes and (
            position % spacing == 0
            or position == self._forks.get(sequence)
            or position in self._prompt_stops(sequence)
        )

    def _release_saves(self, sequence: Sequence) -> None:
        self.pools[self._group].release([block for _, block in self._saves.pop(sequence, ())])

    def _save(self, sequence: Sequence, copied: bool) -> None:
        """Without `copied`, the sequence is ending, and its own blocks become the checkpoint."""
        if not self.reuses_prefixes:
            return
        digest = sequence.digest(sequence.computed, self._block_size)
        for group in self._groups_at(sequence.computed):
            pool, live = self.pools[group], self._live(sequence, group)
            if not copied:
                pool.publish(live, digest)
            elif not pool.find([digest]) and pool.can_take(1):
                [block] = pool.take(1)
                self._copy(Copy(group, live, block))
                pool.publish(block, digest)
                pool.release([block])

    def _set_export_aside(self, sequence: Sequence) -> None:
        if sequence.exporters and sequence.computed == sequence.prompt_length - 1:
            self._copy(Copy(self._group, *sequence.block_ids[self._group]))
