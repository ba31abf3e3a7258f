"""What every back end needs of a `QuantizedMatrix`: checks, slices, digests and plain values."""

import math
from dataclasses import fields, replace

import torch
import xxhash
from torch import Tensor

from hookspecs.checkpoints import QuantizedMatrix

FP8 = torch.float8_e4m3fn
SCALE_TYPES = (torch.float32, torch.float16, torch.bfloat16)
GROUP = 32
CHUNK_WEIGHTS = 2**22


def require_sound(m: QuantizedMatrix) -> None:
    rows, width = m.codes.shape
    blocks, groups = math.ceil(width / m.block_size), math.ceil(width / m.group_size)
    zeros = None if isinstance(m.zeros, int) else m.zeros
    wanted = {
        "codes": (m.codes, (rows, width), (torch.uint8, FP8)),
        "scales": (m.scales, (rows, blocks), SCALE_TYPES),
        "zeros": (zeros, (rows, blocks), (torch.uint8,)),
        "offsets": (m.offsets, (rows, blocks), (m.scales.dtype,)),
        "group_scales": (m.group_scales, (rows, groups), (torch.int8,)),
        "group_offsets": (m.group_offsets, (rows, groups), (torch.int8,)),
        "columns": (m.columns, (width,), (torch.int32,)),
    }
    for name, (tensor, shape, types) in wanted.items():
        if tensor is not None and (tensor.shape != shape or tensor.dtype not in types):
            raise ValueError(f"{name} must have shape {shape} and a type among {types}")

    shifted = zeros is not None or m.offsets is not None
    has_zero = zeros is not None or m.zeros != 0
    grouped = m.group_scales is not None or m.group_offsets is not None
    fp8 = m.codes.dtype == FP8
    inputs = [] if m.columns is None else m.columns[m.columns != -1].sort().values.tolist()
    rules = {
        "bits must be from 1 to 8": 1 <= m.bits <= 8,
        "codes must be below 2 ** bits": fp8 or not int(m.codes.max()) >> m.bits,
        "zeros must be from 0 to 255": zeros is not None or 0 <= m.zeros <= 255,
        "float8 has 8 bits, and only scales": not fp8
        or (m.bits == 8 and not (shifted or has_zero or grouped)),
        "a tensor of zeros excludes offsets": zeros is None or m.offsets is None,
        "group_offsets needs offsets": m.group_offsets is None or m.offsets is not None,
        "group_size must be 32, or 16 with one zero and no offsets": m.group_size == GROUP
        or (m.group_size == GROUP // 2 and not shifted),
        "with groups, block_size and the width must be multiples of 32": not grouped
        or not (m.block_size % GROUP or width % GROUP),
        "a table has 16 numbers from -128 to 127, for 4 bits without zeros": m.table is None
        or (m.bits == 4 and not has_zero and [-128 <= n < 128 for n in m.table] == [True] * 16),
        "columns must name each input once": inputs == [*range(len(inputs))],
    }
    for rule, holds in rules.items():
        if not holds:
            raise ValueError(rule)


def take_inputs(m: QuantizedMatrix, inputs: slice) -> QuantizedMatrix:
    """It keeps whole blocks, and marks their other columns as multiplying nothing."""
    width = m.codes.shape[1]
    start, stop, _ = inputs.indices(m.shape[1])
    columns = torch.arange(width, dtype=torch.int32) if m.columns is None else m.columns
    columns = torch.where((start <= columns) & (columns < stop), columns - start, -1)
    used = (columns >= 0).nonzero()
    first, last = int(used[0]), int(used[-1])
    if first // m.block_size == last // m.block_size and m.group_scales is m.group_offsets is None:
        end = last + 1  # Within one block, it can begin anywhere.
    else:
        first -= first % m.block_size
        end = min(last + GROUP - last % GROUP, width)
    sizes = dict.fromkeys(["scales", "zeros", "offsets"], m.block_size) | {"codes": 1}
    sizes |= dict.fromkeys(["group_scales", "group_offsets"], m.group_size)
    cut = {
        name: tensor[:, first // size : math.ceil(end / size)]
        for name, size in sizes.items()
        if isinstance(tensor := getattr(m, name), Tensor)
    }
    return replace(m, columns=columns[first:end], **cut)  # type: ignore[arg-type]


def dequantize(values: Tensor | QuantizedMatrix, dtype: torch.dtype | None = None) -> Tensor:
    """A few rows at a time, since each step of the formula needs a copy of them."""
    if isinstance(values, Tensor):
        return values.to(dtype or values.dtype)
    out = torch.empty(values.shape, dtype=dtype or torch.float32)
    step = max(CHUNK_WEIGHTS // values.codes.shape[1], 1)
    for at in range(0, len(out), step):
        out[at : at + step] = values.take_rows(slice(at, at + step)).dequantize()
    return out


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def digest(values: Tensor | QuantizedMatrix) -> bytes:
    if isinstance(values, Tensor):
        return xxhash.xxh3_128_digest(bytes_of(values))
    parts = [getattr(values, field.name) for field in fields(values)]
    spelt = [(one.dtype, digest(one)) if isinstance(one, Tensor) else one for one in parts]
    return xxhash.xxh3_128_digest(repr(spelt).encode())
