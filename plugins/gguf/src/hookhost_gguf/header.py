"""Parses a GGUF file's header.

`gguf.GGUFReader` makes several arrays for each string, which takes many seconds for a vocabulary.
It also needs the whole file, and a header on the hub is checked before that is downloaded.
"""

import math
import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFReader
from gguf import GGUFValueType as Type

from hookhost_gguf.index import Span
from hookspecs import ConfigError

Fetch = Callable[[int, int], bytes]
"""Takes an offset and a number of bytes."""

FIRST_READ = 1 << 20
LARGEST_HEADER = 256 << 20
_LENGTH = struct.Struct("<Q")


class Header(NamedTuple):
    file: str
    metadata: dict[str, Any]
    tensors: dict[str, Span]


class _Cursor:
    def __init__(self, file: str, size: int, fetch: Fetch) -> None:
        self._file, self._size, self._fetch = file, size, fetch
        self.data = fetch(0, min(size, FIRST_READ))
        self.at = 0

    def take(self, count: int) -> bytes:
        start, end, held = self.at, self.at + count, len(self.data)
        if end > held:
            if end > LARGEST_HEADER:
                raise ValueError(f"a field of {count} bytes")
            if end <= self._size:
                self.data += self._fetch(held, min(max(end, 2 * held), self._size) - held)
            if end > len(self.data):
                raise ConfigError(f"{self._file} is truncated within its header; download it again")
        self.at = end
        return self.data[start:end]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def string(self) -> str:
        return self.take(*_LENGTH.unpack(self.take(8))).decode(errors="replace")

    def strings(self, count: int) -> list[str]:
        """`string` many times, without its calls while the bytes are at hand."""
        found, data, at, unpack = [], self.data, self.at, _LENGTH.unpack_from
        for _ in range(count):
            start = at + 8
            if start <= len(data) and (end := start + unpack(data, at)[0]) <= len(data):
                found.append(data[start:end].decode("utf-8", "replace"))
                at = end
            else:
                self.at = at
                found.append(self.string())
                data, at = self.data, self.at
        self.at = at
        return found

    def values(self, kind: Type, count: int) -> list[Any]:
        if kind == Type.STRING:
            return self.strings(count)
        if kind == Type.ARRAY:
            return [self.values(Type(self.integer(4)), self.integer(8)) for _ in range(count)]
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[kind])
        return list(np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist())

    def value(self) -> Any:
        [value] = self.values(kind := Type(self.integer(4)), 1)
        # The shortest decimal, so that 1e-05 is not 9.99999974e-06.
        return float(str(np.float32(value))) if kind == Type.FLOAT32 else value


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            return parse_header(str(path), size, lambda at, n: os.pread(file.fileno(), n, at))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def parse_header(file: str, size: int, fetch: Fetch) -> Header:
    cursor = _Cursor(file, size, fetch)
    if cursor.data.startswith(b"version https://git-lfs"):
        raise ConfigError(f"{file} is a Git LFS pointer, not a GGUF file; run `git lfs pull`")
    if not size or cursor.take(min(size, 4)) != b"GGUF":
        raise ConfigError(f"{file} is not a GGUF file: it does not start with the letters GGUF")
    if (version := cursor.integer(4)) not in (2, 3):
        what = f"of GGUF version {version}" if version & 0xFFFF else "big-endian"
        raise ConfigError(f"{file} is {what}; only little-endian versions 2 and 3 are supported")
    try:
        return _parse(file, size, cursor)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file} has a corrupt header ({error}); download it again") from None


def _parse(file: str, size: int, cursor: _Cursor) -> Header:
    tensor_count, key_count = cursor.integer(8), cursor.integer(8)
    metadata = {cursor.string(): cursor.value() for _ in range(key_count)}
    listed = []
    for _ in range(tensor_count):
        name, sizes = cursor.string(), cursor.values(Type.UINT64, cursor.integer(4))
        if not (sizes and all(sizes)):
            raise ValueError(f"the tensor {name!r} is empty")
        listed.append((name, tuple(sizes[::-1]), cursor.integer(4), cursor.integer(8)))
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if not (isinstance(alignment, int) and alignment > 0):
        raise ValueError(f"general.alignment is {alignment!r}")
    start = cursor.at + -cursor.at % alignment

    tensors = {}
    for name, shape, number, offset in listed:
        if number not in GGML_QUANT_SIZES:
            raise ConfigError(
                f"{file}: the tensor {name} has the unknown type {number}; "
                "use another quantization, such as Q4_K_M"
            )
        kind = GGMLQuantizationType(number)
        weights, each = GGML_QUANT_SIZES[kind]
        if shape[-1] % weights:
            raise ValueError(f"the rows of {name!r} are not whole blocks of {kind.name}")
        length = math.prod(shape) // weights * each
        tensors[name] = Span(file, start + offset, length, kind.name, shape)
    if (end := max((span.offset + span.size for span in tensors.values()), default=0)) > size:
        raise ConfigError(f"{file} is truncated: it has {size} of {end} bytes; download it again")
    return Header(file, metadata, tensors)
