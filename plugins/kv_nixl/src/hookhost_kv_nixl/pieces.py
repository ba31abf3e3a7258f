"""Which bytes a rank reads from which of the peer's ranks.

Pieces are an array with a row for each: its local address, its remote address, and its size.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from hookhost_kv_nixl.channel import PeerError
from hookhost_kv_nixl.wire import Region
from hookspecs import Shard


def plan(
    rank: int, here: Region, theirs: Sequence[Region], blocks: Sequence[tuple[int, int]]
) -> Iterator[tuple[int, np.ndarray]]:
    """Some of the peer's ranks, and each one's pieces. `blocks` pairs local ids with remote."""
    ours, total = here.shard, theirs[0].shard.total
    first, end = ours.number * total // ours.total, -(-(ours.number + 1) * total // ours.total)
    ids = np.array([(*pair, 0) for pair in blocks], np.int64).reshape(-1, 1, 3)
    for number in range(first, end):
        holders = [at for at, there in enumerate(theirs) if there.shard.number == number]
        there = theirs[source := holders[rank % len(holders)]]
        starts = ids * (here.block_bytes, there.block_bytes, 0)
        starts += here.address, there.address, 0
        yield source, (starts + _within_a_block(here, there)).reshape(-1, 3)


def merge(pieces: np.ndarray) -> np.ndarray:
    """Join the pieces that are neighbours on both sides."""
    pieces = pieces[pieces[:, 0].argsort()]
    begins = np.ones(len(pieces), bool)
    begins[1:] = (pieces[:-1, :2] + pieces[:-1, 2:] != pieces[1:, :2]).any(axis=1)
    merged: np.ndarray = pieces[begins]
    merged[:, 2] = np.add.reduceat(pieces[:, 2], begins.nonzero()[0])
    return merged


def _within_a_block(here: Region, there: Region) -> np.ndarray:
    ours, theirs = here.shard, there.shard
    if (ours, here.block_bytes) == (theirs, there.block_bytes):
        return np.array([(0, 0, here.block_bytes)])
    if not ours.strips or _whole(ours) != _whole(theirs):
        raise PeerError(
            "its KV is laid out differently, and this model's family does not say how to convert "
            "it; give both servers the same --tensor-parallel-size"
        )
    pieces = []
    for local, remote in zip(ours.strips, theirs.strips, strict=True):
        local_start, remote_start = ours.number * local.width, theirs.number * remote.width
        start = max(local_start, remote_start)
        size = min(local_start + local.width, remote_start + remote.width) - start
        first = local.offset + start - local_start, remote.offset + start - remote_start, size
        pieces.append(first + np.outer(np.arange(local.rows), (local.stride, remote.stride, 0)))
    return np.concatenate(pieces)


def _whole(shard: Shard) -> list[tuple[int, int]]:
    return [(strip.rows, strip.width * shard.total) for strip in shard.strips]
