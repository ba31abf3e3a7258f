"""Reads a worker's tensors from GGUF files, a few rows at a time. It maps nothing."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from gguf import GGMLQuantizationType, dequantize
from torch import Tensor

from hookhost_gguf.blocks import FLOATS, LAYOUTS, Array, Fields
from hookhost_gguf.index import Entry, Span, Transpose
from hookspecs import ConfigError
from hookspecs.checkpoints import QuantizedMatrix, StoredTensor

CHUNK_WEIGHTS = 1 << 19
"""Few enough for a chunk and its temporaries to stay in the cache."""


class GGUFCheckpoint:
    """Implements `Checkpoint`."""

    def __init__(self, index: dict[str, Entry]) -> None:
        self._index = index
        self.stored = {name: _describe(entry) for name, entry in index.items()}

    def read(self, name: str) -> Tensor | QuantizedMatrix:
        entry, dtype = self._index[name], self.stored[name].dtype
        if not entry.spans:
            return torch.tensor(entry.integers, dtype=dtype)
        return _tensor(entry, dtype) if dtype else _matrix(entry)


def _describe(entry: Entry) -> StoredTensor:
    if not entry.spans:
        return StoredTensor(entry.shape, torch.int64)
    span, *others = entry.spans
    if not (others or entry.stored_as):
        if span.type in FLOATS:
            return StoredTensor(entry.shape, getattr(torch, FLOATS[span.type]))
        if span.type in LAYOUTS and len(entry.shape) == 2:
            return StoredTensor(entry.shape, None, span.size)
    return StoredTensor(entry.shape, torch.float32)


def _matrix(entry: Entry) -> QuantizedMatrix:
    [span] = entry.spans
    layout = LAYOUTS[span.type]
    fields = _decode(span, layout.decode)
    if span.type == "MXFP4":  # Its scales are powers of two, which bfloat16 holds exactly.
        fields["scales"] = fields["scales"].bfloat16()
    matrix = QuantizedMatrix(
        bits=layout.bits,
        block_size=layout.block_size,
        zeros=layout.zeros,
        group_size=layout.group_size,
        table=layout.table,
        **fields,
    )
    if entry.rows:
        matrix = matrix.take_rows(_order(entry.rows, entry.shape[0]))
    if entry.columns:
        matrix = replace(matrix, columns=_order(entry.columns, entry.shape[1]).argsort().int())
    return matrix


def _tensor(entry: Entry, dtype: torch.dtype) -> Tensor:
    first, *others = (_floats(span).to(dtype) for span in entry.spans)
    values = (torch.cat([first, *others]) if others else first).view(entry.shape)
    if entry.rows:
        values = values[_order(entry.rows, entry.shape[0])]
    if entry.columns:
        values = values[..., _order(entry.columns, entry.shape[-1])]
    if entry.stored_as == "plus_one":
        return values - 1
    return values.neg().log() if entry.stored_as == "negated_exp" else values


def _floats(span: Span) -> Tensor:
    if span.type in FLOATS:
        data = torch.empty(span.size, dtype=torch.uint8)
        _read_into(data.numpy(), span, 0)
        return data.view(getattr(torch, FLOATS[span.type])).view(-1, span.shape[-1])
    kind = GGMLQuantizationType[span.type]
    return _decode(span, lambda data: {"values": dequantize(data, kind)})["values"]


def _order(transpose: Transpose, size: int) -> Tensor:
    """The place in the file of each of an axis's entries."""
    order = torch.arange(size)
    moved = order[transpose.start :].view(-1, transpose.a, transpose.b, transpose.run)
    return torch.cat([order[: transpose.start], moved.transpose(1, 2).flatten()])


def _decode(span: Span, decode: Callable[[Array], Fields]) -> dict[str, Tensor]:
    """Each field that `decode` gives, with a row for each of the span's."""
    rows = span.weights // span.shape[-1]
    step = max(CHUNK_WEIGHTS // span.shape[-1], 1)
    buffer = np.empty((min(step, rows), span.size // rows), np.uint8)
    out: Fields = {}
    for start in range(0, rows, step):
        data = buffer[: rows - start]
        _read_into(data, span, start * buffer.shape[1])
        for name, values in decode(data).items():
            if name not in out:
                out[name] = np.empty((rows, values.size // len(data)), values.dtype)
            out[name][start : start + step] = values.reshape(len(data), -1)
    return {name: torch.from_numpy(values) for name, values in out.items()}


def _read_into(buffer: Array, span: Span, start: int) -> None:
    view, at = buffer.reshape(-1).data, span.offset + start
    try:
        with Path(span.file).open("rb", buffering=0) as file:
            while view:
                if not (count := os.preadv(file.fileno(), [view], at)):
                    raise ConfigError(f"{span.file} was truncated while it was being read")
                view, at = view[count:], at + count
    except OSError as error:
        raise ConfigError(f"cannot read {span.file}: {error.strerror}") from None
