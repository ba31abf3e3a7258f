"""Tables of rows of bytes, in memory or on disk. Any thread may gather from them."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Protocol
from weakref import finalize

import numpy as np
import psutil
import xxhash

from hookhost_ple_offload.sources import Source, stamp
from hookspecs import ConfigError

CHUNK_BYTES = 8 << 20
ENTRY_BYTES = 300
"""What Python spends on a cached row beside its bytes."""


class Table(Protocol):
    source: Source

    @property
    def digest(self) -> bytes: ...

    def gather(self, ids: np.ndarray, out: np.ndarray) -> int:
        """Fill `out`, and return how many of the rows were in memory."""


class RowCache:
    """The rows that were used last, of all tables."""

    def __init__(self, size: int) -> None:
        self._room = size
        self._rows: OrderedDict[tuple[str, int], bytes] = OrderedDict()
        self._lock = threading.Lock()

    def find(self, table: str, ids: list[int]) -> dict[int, bytes]:
        with self._lock:
            found = {id: row for id in ids if (row := self._rows.get((table, id)))}
            for id in found:
                self._rows.move_to_end((table, id))
            return found

    def add(self, table: str, rows: dict[int, bytes]) -> None:
        with self._lock:
            for id, row in rows.items():
                if self._rows.setdefault((table, id), row) is row:
                    self._room -= len(row) + ENTRY_BYTES
            while self._room < 0 and self._rows:
                self._room += len(self._rows.popitem(last=False)[1]) + ENTRY_BYTES


class DiskTable:
    """It reads and does not map, so that a file which shrinks is an error and not a crash."""

    def __init__(self, source: Source, cache: RowCache) -> None:
        self.source = source
        self._cache = cache
        self._starts = np.array([0, *accumulate(piece.rows for piece in source.pieces)])
        files = ExitStack()
        finalize(self, files.close)
        opened = {
            path: files.enter_context(Path(path).open("rb", buffering=0)).fileno()  # noqa: SIM115
            for path in {piece.path for piece in source.pieces}
        }
        self._files = [opened[piece.path] for piece in source.pieces]

    @cached_property
    def digest(self) -> bytes:
        digest = xxhash.xxh3_128()
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.digest()

    def chunks(self) -> Iterator[bytes]:
        for index, piece in enumerate(self.source.pieces):
            end = piece.offset + piece.rows * self.source.row_bytes
            for offset in range(piece.offset, end, CHUNK_BYTES):
                yield self._read(index, offset, min(CHUNK_BYTES, end - offset))
            self._require_unchanged(index)

    def gather(self, ids: np.ndarray, out: np.ndarray) -> int:
        wanted, size, pieces = ids.tolist(), self.source.row_bytes, self.source.pieces
        rows = self._cache.find(self.source.name, wanted)
        hits = sum(id in rows for id in wanted)
        missing = np.array(sorted(set(wanted) - rows.keys()), np.int64)
        owners = np.searchsorted(self._starts, missing, side="right") - 1
        within = (missing - self._starts[owners]).tolist()
        places = [
            (index, pieces[index].offset + row * size)
            for index, row in zip(owners.tolist(), within, strict=True)
        ]
        for index, offset in places:  # The disk then works on all of them at once.
            os.posix_fadvise(self._files[index], offset, size, os.POSIX_FADV_WILLNEED)
        read = dict(zip(missing.tolist(), (self._read(*at, size) for at in places), strict=True))
        for index in set(owners.tolist()):
            self._require_unchanged(index)
        self._cache.add(self.source.name, read)
        rows |= read
        out[:] = np.frombuffer(b"".join(rows[id] for id in wanted), np.uint8).reshape(out.shape)
        return hits

    def _read(self, index: int, offset: int, size: int) -> bytes:
        if len(data := os.pread(self._files[index], size, offset)) < size:
            raise OSError(f"{self.source.pieces[index].path} is cut short")
        return data

    def _require_unchanged(self, index: int) -> None:
        if stamp(os.fstat(self._files[index])) != (piece := self.source.pieces[index]).stamp:
            raise OSError(f"{piece.path} has been changed")


class RamTable:
    def __init__(self, source: Source) -> None:
        size, free = source.rows * source.row_bytes, psutil.virtual_memory().available
        if size > free:
            raise ConfigError(
                f"{source.name} needs {size / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free; "
                "use --ple-storage disk"
            )
        self.source = source
        self._rows = np.empty((source.rows, source.row_bytes), np.uint8)
        rest = self._rows.reshape(-1).data
        for chunk in DiskTable(source, RowCache(0)).chunks():
            rest[: len(chunk)] = chunk
            rest = rest[len(chunk) :]

    @cached_property
    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(self._rows.reshape(-1).data)

    def gather(self, ids: np.ndarray, out: np.ndarray) -> int:
        out[:] = self._rows[ids]
        return len(ids)
