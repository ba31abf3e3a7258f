"""Captured decode steps (CUDA graphs, or tapes on the CPU) at a few batch sizes."""

import bisect
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from hookspecs.models import Network
from hookspecs.ops import BLOCK_TOKENS, PagedBatch
from host.ops.device import fill
from host.ops.interface import HostOps
from host.worker.inputs import pages
from host.worker.orders import Pass

BUCKET_STEP, LARGEST_BUCKET = 16, 256


def buckets(max_sequences: int) -> list[int]:
    """Powers of two, and then even steps."""
    most = min(max_sequences, LARGEST_BUCKET)
    sizes = [1, 2, 4, 8, *range(BUCKET_STEP, most, BUCKET_STEP)]
    return [size for size in sizes if size < most] + [most]


class CapturedDecodes:
    """A batch is padded to its bucket with one-token sequences, in each cache's last block.

    That block must be no request's. To the kernels, padding is then like any other sequence.
    """

    @torch.inference_mode()
    def __init__(
        self,
        ops: HostOps,
        model: Network,
        caches: Sequence[Tensor],
        max_sequences: int,
        max_length: int,
    ) -> None:
        self._model = model
        each = range(1, min(max_sequences, ops.captures_each_size_to) + 1)
        self._sizes = each or buckets(max_sequences)
        self._max_length = max_length
        most, buffer = self._sizes[-1], partial(torch.zeros, dtype=torch.int32, device=ops.device)
        entries = most * math.ceil(max_length / BLOCK_TOKENS)
        self._token_ids = buffer(most)
        self._state = [PagedBatch(cache, buffer(most, 4), buffer(entries)) for cache in caches]
        self._lay_out(Pass([], [], [], []), most)
        # The largest comes first, so that the others fit into the memory that it took.
        self._steps = {size: ops.capture(self._step(size)) for size in self._sizes[::-1]}

    def covers(self, work: Pass) -> bool:
        rows = len(work.spans)
        return (
            rows <= self._sizes[-1]
            and all(count == 1 for _, count in work.spans)
            and work.wanted == [list(range(rows))]
        )

    def logits(self, token_ids: Tensor, work: Pass) -> Tensor:
        """They are valid until the next call."""
        rows = len(work.spans)
        size = self._sizes[bisect.bisect_left(self._sizes, rows)]
        self._lay_out(work, size)
        fill(self._token_ids, token_ids)
        logits = self._steps[size]()
        return logits if size == rows else logits[:rows]

    def _step(self, size: int) -> Callable[[], Tensor]:
        token_ids = self._token_ids[:size]
        state = [PagedBatch(one.cache, one.chunks[:size], one.block_ids) for one in self._state]
        return lambda: self._model.logits(self._model.forward(token_ids, state))

    def _lay_out(self, work: Pass, size: int) -> None:
        """A GPU kernel checks no index, and a wrong one would corrupt other requests silently."""
        padding = size - len(work.spans)
        for group, batch in enumerate(self._state):
            spare, tables = batch.cache.shape[0] - 1, [tables[group] for tables in work.block_ids]
            for (position, _), table in zip(work.spans, tables, strict=True):
                if position >= min(len(table) * BLOCK_TOKENS, self._max_length):
                    raise RuntimeError(f"position {position} is beyond its blocks or the context")
            chunks, block_ids = pages(
                [*work.spans, *[(0, 1)] * padding], [*tables, *[[spare]] * padding]
            )
            own = all(min(table) >= 0 and max(table) < spare for table in tables)
            if block_ids.numel() > batch.block_ids.numel() or not own:
                raise RuntimeError("a step's block tables do not fit the captured buffers")
            fill(batch.chunks, chunks)
            fill(batch.block_ids, block_ids)
