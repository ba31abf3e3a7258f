"""Lays a pass's sequences out as tensors, on the host."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor

from host.worker.orders import Pass


def int32(values: Sequence[object]) -> Tensor:
    return torch.from_numpy(np.array(values, np.int32))


def pages(
    spans: Sequence[tuple[int, int]], tables: Sequence[Sequence[int]]
) -> tuple[Tensor, Tensor]:
    """The `chunks` and `block_ids` of one group's `PagedBatch`."""
    first_rows = accumulate((count for _, count in spans), initial=0)
    first_blocks = accumulate(map(len, tables), initial=0)
    places = [
        (row, count, start, block)
        for (start, count), row, block in zip(spans, first_rows, first_blocks, strict=False)
    ]
    return int32(places), int32(list(chain(*tables)))


def saves(work: Pass, rows: int) -> Tensor:
    """The `saves` of the recurrent group's `PagedBatch`."""
    blocks = np.full(rows, -1, np.int32)
    for row, block in work.saves:
        blocks[row] = block
    return torch.from_numpy(blocks)


def slots(work: Pass, of: Mapping[bytes | None, int], rows: int = 0) -> Tensor:
    """The slot of each row's variant. Further `rows` get the base model's."""
    own = np.repeat([of[one] for one in work.variants], [n or 1 for _, n in work.spans])
    return torch.from_numpy(np.pad(own, (0, max(rows - len(own), 0))).astype(np.int32))


def grams(work: Pass, context: int) -> Tensor:
    """[tokens, 1 + context]: each token and then those before it, or -1 before position 0."""
    known: list[int] = []
    places: list[int] = []
    for (_, count), history in zip(work.spans, work.histories, strict=True):
        known += [-1] * (context - len(history)) + list(history)
        own = work.token_ids[len(places) : len(places) + count]
        places += range(len(known), len(known) + count)
        known += own
    return torch.from_numpy(np.array(known)[np.array(places)[:, None] - np.arange(1 + context)])
