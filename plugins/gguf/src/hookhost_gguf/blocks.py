"""Unpacks GGML's blocks into the fields of a `QuantizedMatrix`. No weight is rounded.

A decoder takes the blocks' fields in file order, each gathered into one flat array of bytes, so
that every operation is one long loop.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from gguf import quants
from numpy.typing import NDArray

Array = NDArray[Any]
Fields = dict[str, Array]


class Layout(NamedTuple):
    sizes: tuple[int, ...]
    """The bytes of each field of a block."""
    decoder: Callable[..., Fields]
    bits: int
    block_size: int = 32
    zeros: int = 0
    group_size: int = 32
    table: Sequence[int] | None = None

    def decode(self, data: Array) -> Fields:
        blocks = data.reshape(-1, sum(self.sizes))
        bounds = pairwise(accumulate(self.sizes, initial=0))
        fields = (blocks[:, a:b].view(_run(b - a)).flatten().view(np.uint8) for a, b in bounds)
        return self.decoder(*fields)


def _run(size: int) -> str:
    """A type whose items are `size` bytes, which numpy moves in one step."""
    return f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"


def _unpack(data: Array, bits: int, run: int, shift: int = 0) -> Array:
    """`run` bytes hold `run` values in their lowest bits, `run` more in the next, and so on."""
    out = np.empty((len(data) // run, 8 // bits), _run(run))
    words = data.view(f"u{min(run, 8)}")
    plane = np.empty_like(words)
    mask = int.from_bytes(bytes([(1 << bits) - 1 << shift]) * words.itemsize)
    for index in range(8 // bits):
        by = index * bits - shift
        (np.right_shift if by > 0 else np.left_shift)(words, abs(by), out=plane)
        plane &= mask
        out[:, index] = plane.view(out.dtype)
    return out.view(np.uint8).reshape(-1)


def _q4_0(d: Array, qs: Array) -> Fields:
    return {"codes": _unpack(qs, 4, 16), "scales": d.view(np.float16)}


def _q4_1(d: Array, m: Array, qs: Array) -> Fields:
    return _q4_0(d, qs) | {"offsets": m.view(np.float16)}


def _q5_0(d: Array, qh: Array, qs: Array) -> Fields:
    fields = _q4_0(d, qs)
    fields["codes"] |= np.unpackbits(qh, bitorder="little") * np.uint8(16)
    return fields


def _q5_1(d: Array, m: Array, qh: Array, qs: Array) -> Fields:
    return _q5_0(d, qh, qs) | {"offsets": m.view(np.float16)}


def _q8_0(d: Array, qs: Array) -> Fields:
    return {"codes": qs ^ 0x80, "scales": d.view(np.float16)}


def _q3_k(qh: Array, qs: Array, low: Array, high: Array, d: Array) -> Fields:
    return {
        "codes": _unpack(qs, 2, 32) | _unpack(qh, 1, 32, shift=2),
        "scales": d.view(np.float16),
        "group_scales": (_unpack(low, 4, 8) | _unpack(high, 2, 4, shift=4)).view(np.int8) - 32,
    }


def _q4_k(d: Array, dmin: Array, scales: Array, mins: Array, rest: Array, qs: Array) -> Fields:
    def six_bits(first: Array, nibbles: Array) -> Array:
        """The first four groups take six bits of a byte, and lend two to the last four."""
        last = nibbles & 0x0F | first >> 6 << 4
        halves = [(first & 0x3F).view(np.uint32), last.view(np.uint32)]
        return np.stack(halves, axis=1).view(np.int8)

    return {
        "codes": _unpack(qs, 4, 32),
        "scales": d.view(np.float16),
        "offsets": -dmin.view(np.float16),
        "group_scales": six_bits(scales, rest),
        "group_offsets": six_bits(mins, rest >> 4),
    }


def _q5_k(
    d: Array, dmin: Array, scales: Array, mins: Array, rest: Array, qh: Array, qs: Array
) -> Fields:
    fields = _q4_k(d, dmin, scales, mins, rest, qs)
    fields["codes"] |= _unpack(qh, 1, 32, shift=4)
    return fields


def _q6_k(ql: Array, qh: Array, scales: Array, d: Array) -> Fields:
    codes = _unpack(ql, 4, 64)
    codes |= _unpack(qh, 2, 32, shift=4)
    return {"codes": codes, "scales": d.view(np.float16), "group_scales": scales.view(np.int8)}


def _iq4_xs(d: Array, high: Array, low: Array, qs: Array) -> Fields:
    scales = _unpack(low, 4, 1) | _unpack(high, 2, 1, shift=4)
    return _q4_0(d, qs) | {"group_scales": scales.view(np.int8) - 32}


def _mxfp4(e: Array, qs: Array) -> Fields:
    # The table is twice E2M1's values, so that it holds integers.
    return {"codes": _unpack(qs, 4, 16), "scales": np.ldexp(np.float32(1), e.astype("i4") - 128)}


LAYOUTS = {
    "Q4_0": Layout((2, 16), _q4_0, bits=4, zeros=8),
    "Q4_1": Layout((2, 2, 16), _q4_1, bits=4),
    "Q5_0": Layout((2, 4, 16), _q5_0, bits=5, zeros=16),
    "Q5_1": Layout((2, 2, 4, 16), _q5_1, bits=5),
    "Q8_0": Layout((2, 32), _q8_0, bits=8, zeros=128),
    "Q3_K": Layout((32, 64, 8, 4, 2), _q3_k, bits=3, block_size=256, zeros=4, group_size=16),
    "Q4_K": Layout((2, 2, 4, 4, 4, 128), _q4_k, bits=4, block_size=256),
    "Q5_K": Layout((2, 2, 4, 4, 4, 32, 128), _q5_k, bits=5, block_size=256),
    "Q6_K": Layout((128, 64, 16, 2), _q6_k, bits=6, block_size=256, zeros=32, group_size=16),
    "IQ4_NL": Layout((2, 16), _q4_0, bits=4, table=quants.IQ4_NL.kvalues),
    "IQ4_XS": Layout((2, 2, 4, 128), _iq4_xs, bits=4, block_size=256, table=quants.IQ4_NL.kvalues),
    "MXFP4": Layout((1, 16), _mxfp4, bits=4, table=quants.MXFP4.kvalues),
}
FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def is_readable(kind: str) -> bool:
    """`gguf.quants` has a class for each type that it can dequantize."""
    return kind in FLOATS or hasattr(quants, kind)
