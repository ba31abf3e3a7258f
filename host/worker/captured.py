"""Captured steps (CUDA graphs, or tapes on the CPU) of a few shapes."""

import bisect
import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hookspecs import Config
from hookspecs.models import Network
from hookspecs.ops import BLOCK_TOKENS, PagedBatch
from host.models.variants import Variants
from host.ops.device import fill
from host.ops.interface import HostOps, Uncapturable
from host.worker import inputs
from host.worker.orders import Pass

logger = logging.getLogger(__name__)

BUCKET_STEP, LARGEST_BUCKET = 16, 256
RAGGED_ROWS = 16, 32, 64, 128, 192, 256, 384, 512
"""Of the steps in which a sequence has several tokens. Larger ones hide the cost of launching."""


class Shape(NamedTuple):
    rows: int
    sequences: int


def buckets(max_sequences: int) -> list[int]:
    """Powers of two, and then even steps."""
    most = min(max_sequences, LARGEST_BUCKET)
    sizes = [1, 2, 4, 8, *range(BUCKET_STEP, most, BUCKET_STEP)]
    return [size for size in sizes if size < most] + [most]


class CapturedSteps:
    """A batch is padded to its shape with sequences in each cache's last block.

    That block must be no request's. To the kernels, padding is then like any other sequence.
    Decodes get more sequences of one token. Other batches get one long sequence, and empty ones.

    A batch with variants has steps of its own, each of which is captured when it is first needed.
    """

    @torch.inference_mode()
    def __init__(
        self,
        ops: HostOps,
        model: Network,
        caches: Sequence[Tensor],
        config: Config,
        variants: Variants,
    ) -> None:
        assert config.max_model_len
        self._ops, self._model, self._variants = ops, model, variants
        self._varied: dict[Shape, Callable[[], Tensor]] = {}
        variants.on_change = self._varied.clear  # Those steps point into the layers' tables.
        self._max_length = length = config.max_model_len
        self._paged = [group.kind == "attention" for group in model.state_groups]
        most, longest = config.max_num_seqs, min(config.max_num_batched_tokens, length)
        each = range(1, min(most, ops.captures_each_size_to) + 1)
        self._decodes = [Shape(size, size) for size in each or buckets(most)]
        # With as many sequences as rows, a kernel would take each sequence for one token.
        self._ragged = [
            Shape(rows, min(rows - 1, most + 1))
            for rows in RAGGED_ROWS
            if ops.graphs and rows <= longest
        ]
        # The largest comes first, so that the others fit into the memory that it took.
        shapes = sorted(self._decodes + self._ragged, reverse=True)
        rows, sequences = map(max, zip(*shapes, strict=True))
        entries = sequences * math.ceil(length / BLOCK_TOKENS)
        buffer = partial(torch.zeros, dtype=torch.int32, device=ops.device)
        self._token_ids, self._saves, self._slots = buffer(rows), buffer(rows), buffer(rows)
        self._state = [PagedBatch(cache, buffer(sequences, 4), buffer(entries)) for cache in caches]
        self._steps = {}
        try:
            for shape in shapes:
                self._lay_out(Pass([], [], [], []), shape)
                self._steps[shape] = ops.capture(self._step(shape))
        except Uncapturable as error:
            logger.warning("Running without CUDA graphs, which is slower: %s", error)
            self._decodes = self._ragged = []

    def shape_for(self, work: Pass) -> Shape | None:
        rows, sequences = sum(count for _, count in work.spans), len(work.spans)
        shapes = self._decodes if rows == sequences else self._ragged
        index = bisect.bisect_left(shapes, (rows,))
        return shapes[index] if index < len(shapes) else None

    def run(self, shape: Shape, token_ids: Tensor, work: Pass) -> Tensor:
        """The hidden rows, and then those of the padding. They are valid until the next call."""
        step = self._varied_step(shape) if work.variants else self._steps[shape]
        self._lay_out(work, shape)
        fill(self._token_ids, token_ids)
        if work.variants:
            fill(self._slots, inputs.slots(work, self._variants.slots, shape.rows))
        return step()

    def _varied_step(self, shape: Shape) -> Callable[[], Tensor]:
        if shape not in self._varied:
            plain, slots = self._step(shape), self._slots[: shape.rows].zero_()

            def step() -> Tensor:
                with self._variants.selecting([slots]):
                    return plain()

            self._lay_out(Pass([], [], [], []), shape)  # A rehearsal must touch no request's state.
            self._varied[shape] = self._ops.capture(step)
        return self._varied[shape]

    def _step(self, shape: Shape) -> Callable[[], Tensor]:
        token_ids, saves = self._token_ids[: shape.rows], self._saves[: shape.rows]
        state = [
            PagedBatch(
                one.cache, one.chunks[: shape.sequences], one.block_ids, None if paged else saves
            )
            for one, paged in zip(self._state, self._paged, strict=True)
        ]
        return lambda: self._model.forward(token_ids, state)

    def _lay_out(self, work: Pass, shape: Shape) -> None:
        """A GPU kernel checks no index, and a wrong one would corrupt other requests silently."""
        rows, sequences = (
            shape.rows - sum(n for _, n in work.spans),
            shape.sequences - len(work.spans),
        )
        counts = (
            [1] * rows if shape.rows == shape.sequences else [rows, *[0] * sequences][:sequences]
        )
        spans = [*work.spans, *[(0, count) for count in counts]]
        for group, batch in enumerate(self._state):
            spare, tables = batch.cache.shape[0] - 1, [tables[group] for tables in work.block_ids]
            for (start, count), table in zip(work.spans, tables, strict=True):
                room = len(table) * BLOCK_TOKENS if self._paged[group] else math.inf
                if start + count > min(room, self._max_length):
                    raise RuntimeError(f"position {start} is beyond its blocks or the context")
            padding = [[spare] * (math.ceil(count / BLOCK_TOKENS) or 1) for count in counts]
            chunks, block_ids = inputs.pages(spans, [*tables, *padding])
            own = block_ids.numpy()[: sum(map(len, tables))]
            wrong = ((own < 0) | (own >= spare)).any() or not (
                self._paged[group] or all(0 <= block < spare for _, block in work.saves)
            )
            if wrong or block_ids.numel() > batch.block_ids.numel():
                raise RuntimeError("a step's block tables do not fit the captured buffers")
            fill(batch.chunks, chunks)
            fill(batch.block_ids, block_ids)
        if not all(self._paged):
            fill(self._saves, inputs.saves(work, shape.rows))
