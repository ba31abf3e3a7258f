"""Runs one batch of chunks through the model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import accumulate, chain, islice

import torch
from torch import Tensor

from hookspecs import RequestError
from hookspecs.models import Network
from hookspecs.ops import PagedBatch
from host.models.table import EmbeddingTable
from host.models.variants import Variants
from host.ops.device import Readback, synchronize, upload
from host.ops.interface import HostOps
from host.ops.memory import lazy_zeros
from host.worker import inputs, sampler
from host.worker.captured import CapturedSteps
from host.worker.logprobs import take_rows, token_logprobs
from host.worker.media import Embeddings, batch_fields
from host.worker.orders import Copy, Pass
from host.worker.step import Chunk, ChunkResult, Pending

SCORED_ROWS = 48
"""Prompt positions whose logits are held at once: each is as long as the vocabulary."""


class Runner:
    def __init__(
        self,
        ops: HostOps,
        model: Network,
        caches: Sequence[Tensor],
        tables: Sequence[EmbeddingTable],
        variants: Variants,
        captured: CapturedSteps | None = None,
        embeddings: Embeddings | None = None,
    ) -> None:
        self._embeddings = embeddings
        self._variants = variants
        self._ops = ops
        self._model = model
        self._caches = caches
        self._tables = [table for table in tables if table.needs_host]
        self._context = max((table.context for table in tables), default=0)
        self._captured = captured
        self._picked = inputs.int32([])  # The latest step's tokens, on the device.
        self._unknown: Tensor | None = None
        kinds = [group.kind for group in model.state_groups]
        self._recurrent = kinds.index("recurrent") if "recurrent" in kinds else None
        self._last_rows: Tensor | None = None  # By recurrent block, for a restored one's logits.

    def never_sample(self, token_ids: Sequence[int]) -> None:
        self._unknown = self._upload(token_ids).long() if token_ids else None

    @torch.inference_mode()
    def lead(self, chunks: Sequence[Chunk], announce: Callable[[Pass], None]) -> Pending:
        """Launch a step on rank 0. `announce` has the other ranks `follow`."""
        work, unencoded = self._plan(chunks), dict[int, RequestError]()
        if self._embeddings and any(chunk.media for chunk in chunks):
            work, unencoded = self._embeddings.add_to(work, chunks)
        announce(work)
        if chunks[0].follows is None:
            token_ids = self._upload(work.token_ids)
        else:
            token_ids = take_rows(self._picked, [chunk.follows or 0 for chunk in chunks])
        ops, hidden, back = self._ops, self._forward(token_ids, work), Readback(self._ops.device)
        logits, pooled = self._logits(hidden, work), self._pool(chunks, hidden, work, back)

        picks: Pending = list
        if sampling := [row for chunk in chunks for row in chunk.sampled()]:
            self._picked, picks = sampler.sample(ops, next(logits), sampling, back, self._unknown)
        scored = (
            (chunk.tokens[position + 1], chunk.sampling.prompt_logprobs or 0)
            for chunk in chunks
            for position in chunk.score
        )
        scores = []
        for portion in logits:
            tokens, counts = zip(*islice(scored, len(portion)), strict=True)
            logprobs = ops.log_softmax(portion)
            scores.append(token_logprobs(ops, logprobs, self._upload(tokens), counts, back))
        back.send()

        def collect() -> list[ChunkResult]:
            back.wait()
            picked, found = iter(picks()), chain.from_iterable(read() for read in scores)
            results = []
            for chunk in chunks:
                results.append(result := next(picked) if chunk.sample else ChunkResult())
                if chunk.drafts:
                    result.following = list(islice(picked, len(chunk.drafts)))
                if chunk.score:
                    result.prompt_logprobs = list(islice(found, len(chunk.score)))
                if layer := self._variants.unfit.get(chunk.variant):
                    problem = f"no variant can change {layer}, whose rows are not one to a token"
                    result.error = RequestError(problem, "model")
            for index, vector in pooled.items():
                if isinstance(vector, RequestError):
                    results[index].error = vector
                else:
                    results[index].pooled = vector()
            for index, error in unencoded.items():
                results[index].error, results[index].spoilt = error, True
            return results

        return collect

    @torch.inference_mode()
    def follow(self, work: Pass) -> None:
        for _ in self._logits(self._forward(self._upload(work.token_ids), work), work):
            pass

    @torch.inference_mode()
    def copy(self, order: Copy) -> None:
        self._caches[order.group][order.target] = self._caches[order.group][order.source]
        if order.group == self._recurrent and self._last_rows is not None:
            self._last_rows[order.target] = self._last_rows[order.source]
        synchronize(self._ops.device)  # A transfer may touch either block next, and does not queue.

    def _plan(self, chunks: Sequence[Chunk]) -> Pass:
        rows = [0, *accumulate(max(chunk.end - chunk.start, 1) for chunk in chunks)]
        placed = [(chunk, row - chunk.start) for chunk, row in zip(chunks, rows, strict=False)]
        sampled = [
            row
            for chunk, end in zip(chunks, rows[1:], strict=True)
            if chunk.sample
            for row in range(end - 1 - len(chunk.drafts), end)
        ]
        scored = [position + shift for chunk, shift in placed for position in chunk.score]
        portions = [scored[at : at + SCORED_ROWS] for at in range(0, len(scored), SCORED_ROWS)]
        variants = [chunk.variant for chunk in chunks]
        return Pass(
            [token for chunk in chunks for token in chunk.tokens[chunk.start : chunk.end]],
            [(chunk.start, chunk.end - chunk.start) for chunk in chunks],
            [chunk.block_ids for chunk in chunks],
            [sampled, *portions] if sampled else portions,
            [c.tokens[max(c.start - self._context, 0) : c.start] for c in chunks if self._tables],
            [(at - 1 + shift, block) for chunk, shift in placed for at, block in chunk.saves],
            variants if any(variants) else (),
            every_row=any(chunk.pooling and chunk.pooling.bound.every_row for chunk in chunks),
            token_types=[] if self._caches else [*chain(*map(_token_types, chunks))],
        )

    def _forward(self, token_ids: Tensor, work: Pass) -> Tensor:
        if not self._caches:
            return self._encode(token_ids, work)
        if work.spans[0][1]:
            return self._run(token_ids, work)
        assert self._last_rows is not None
        return take_rows(self._last_rows, self._states(work))

    def _logits(self, hidden: Tensor, work: Pass) -> Iterator[Tensor]:
        """Those of each portion of `work.wanted`, computed when they are asked for."""
        for rows in work.wanted:
            with self._selecting(work, rows):
                logits = self._model.logits(take_rows(hidden, rows))
            yield logits

    def _pool(
        self, chunks: Sequence[Chunk], hidden: Tensor, work: Pass, back: Readback
    ) -> dict[int, Callable[[], list[float]] | RequestError]:
        """For each chunk that ends a pooled prompt, by index: its vector, or why it has none."""
        vectors: dict[int, Callable[[], list[float]] | RequestError] = {}
        row = 0
        for index, chunk in enumerate(chunks):
            first, row = row, row + max(chunk.end - chunk.start, 1)
            if not chunk.pooling:
                continue
            try:
                with self._selecting(work, [first]):  # A variant may change a pooler's head.
                    vector = chunk.pooling.read(hidden[first:row], chunk.start, chunk.end)
            except RequestError as error:
                vectors[index] = error
            else:
                if vector is not None:  # A copy, since it may be a view of a captured step's rows.
                    vectors[index] = back.add(vector.clone())
        return vectors

    def _selecting(self, work: Pass, *choices: Sequence[int]) -> AbstractContextManager[None]:
        """Lets layers vary that get one of these choices of the pass's rows."""
        if not work.variants:
            return nullcontext()
        slots = inputs.slots(work, self._variants.slots).numpy()
        return self._variants.selecting(self._upload(slots[rows].tolist()) for rows in choices)

    def _encode(self, token_ids: Tensor, work: Pass) -> Tensor:
        chunks, _ = inputs.pages(work.spans, [[]] * len(work.spans))
        nothing, types = token_ids[:0], self._upload(work.token_types)
        batch = PagedBatch(nothing, upload(chunks, self._ops.device), nothing, token_types=types)
        with self._selecting(work, range(len(token_ids))):
            return self._model.forward(token_ids, [batch])

    def _run(self, token_ids: Tensor, work: Pass) -> Tensor:
        if self._tables:
            grams = inputs.grams(work, self._context)
            for table in self._tables:
                table.prefetch(grams)
        last = [end - 1 for end in accumulate(count for _, count in work.spans)]
        if self._captured and not work.media and (shape := self._captured.shape_for(work)):
            for table in self._tables:
                table.receive()
            hidden = self._captured.run(shape, token_ids, work)
        else:
            batches = [self._paged(group, work) for group in range(len(self._caches))]
            if work.media:
                fields = batch_fields(work.media, self._ops.device)
                batches = [replace(batch, **fields) for batch in batches]
            every_row = bool(work.saves) or not set(last).issuperset(chain(*work.wanted))
            with self._selecting(work, last, range(len(token_ids))):
                hidden = self._model.forward(token_ids, batches, every_row or work.every_row)
        if self._recurrent is not None:
            if self._last_rows is None:
                size = len(self._caches[self._recurrent]), hidden.shape[1]
                self._last_rows = lazy_zeros(size, hidden.dtype, hidden.device)
            rows, blocks = zip(
                *zip(last, self._states(work), strict=True), *work.saves, strict=True
            )
            self._last_rows[self._upload(blocks)] = take_rows(hidden, rows)
        return hidden

    def _states(self, work: Pass) -> list[int]:
        assert self._recurrent is not None
        return [tables[self._recurrent][0] for tables in work.block_ids]

    def _paged(self, group: int, work: Pass) -> PagedBatch:
        tensors = inputs.pages(work.spans, [tables[group] for tables in work.block_ids])
        chunks, block_ids = (upload(tensor, self._ops.device) for tensor in tensors)
        saves = None
        if group == self._recurrent:  # Even for none, so that no checkpoint compiles a kernel.
            saves = upload(inputs.saves(work, len(work.token_ids)), self._ops.device)
        return PagedBatch(self._caches[group], chunks, block_ids, saves)

    def _upload(self, values: Sequence[object]) -> Tensor:
        return upload(inputs.int32(values), self._ops.device)


def _token_types(chunk: Chunk) -> Sequence[int]:
    assert chunk.pooling
    return chunk.pooling.request.token_type_ids or [0] * chunk.end
