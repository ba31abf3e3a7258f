"""One rank's files. Each is a header and the bytes of one block."""

import fcntl
import os
import struct
import time
from hashlib import sha256
from pathlib import Path

from hookspecs import ConfigError

MAGIC = b"hookKV\r\n"
FORMAT_VERSION = 1
HEADER = struct.Struct("<8sI32s")
"""The magic, the format's version, and a SHA-256 of the rank, the key and the block."""
ANY_KEY = "[0-9a-f]" * 64


class BadFile(Exception):
    """A block's file cannot be used."""


class Store:
    """It touches no file whose name is not a key's. One thread at a time may use it."""

    def __init__(self, root: Path, rank: int, block_bytes: int) -> None:
        self.file_bytes = HEADER.size + block_bytes
        self._rank = rank
        self._folder = root / f"rank-{rank}"
        self._lock = self._claim_folder()
        for unfinished in self._folder.glob(f"{ANY_KEY}.part"):
            unfinished.unlink()

    def close(self) -> None:
        os.close(self._lock)

    def restore_folder(self) -> None:
        """Make and lock it again, if someone has removed or replaced it."""
        if not (
            self._folder.is_dir() and os.path.samestat(self._folder.stat(), os.fstat(self._lock))
        ):
            lock = self._claim_folder()
            self.close()
            self._lock = lock

    def sizes(self) -> dict[str, int]:
        """By key, the least recently used first."""
        files = {p.stem: p.stat() for p in self._folder.glob(f"{ANY_KEY}.kv") if p.is_file()}
        return {
            key: files[key].st_size for key in sorted(files, key=lambda k: files[k].st_mtime_ns)
        }

    def read(self, key: str) -> bytearray:
        try:
            with self._path(key).open("rb") as file:
                header, block = file.read(HEADER.size), file.read(self.file_bytes)
        except OSError as error:
            raise BadFile(f"{key}.kv: {error.strerror}") from None
        if len(header) < HEADER.size or not header.startswith(MAGIC):
            raise BadFile(f"{key}.kv is not a KV file")
        _, version, checksum = HEADER.unpack(header)
        if version != FORMAT_VERSION:
            raise BadFile(f"{key}.kv has format {version}, and this plugin reads {FORMAT_VERSION}")
        if checksum != self._checksum(key, block):
            raise BadFile(f"{key}.kv fails its checksum")
        return bytearray(block)

    def has(self, key: str) -> bool:
        path = self._path(key)
        return path.is_file() and path.stat().st_size == self.file_bytes

    def write(self, key: str, block: bytes) -> None:
        """There is no fsync: a file that a power cut tears fails its checksum."""
        part = self._path(key).with_suffix(".part")
        try:
            part.write_bytes(HEADER.pack(MAGIC, FORMAT_VERSION, self._checksum(key, block)) + block)
            part.replace(self._path(key))
        finally:
            part.unlink(missing_ok=True)

    def mark_used(self, key: str) -> None:
        # The file system's own clock is too coarse to order a prompt's blocks.
        now = time.time_ns()
        os.utime(self._path(key), ns=(now, now))

    def remove(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)

    def _claim_folder(self) -> int:
        root = self._folder.parent
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise ConfigError(f"--kv-disk-path {root}: {error.strerror}") from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            raise ConfigError(f"--kv-disk-path {root} is in use by another server") from None
        return lock

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.kv"

    def _checksum(self, key: str, block: bytes) -> bytes:
        digest = sha256(f"{self._rank} {key} ".encode())
        digest.update(block)
        return digest.digest()
