"""Lays a pass's sequences out as tensors, on the host."""

from collections.abc import Sequence
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor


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
