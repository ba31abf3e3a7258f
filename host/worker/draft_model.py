"""Runs a draft model for the engine's requests, with a simple KV cache of its own."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from hookspecs import CacheLayout, Config, RequestView, SamplingParams
from hookspecs.ops import BLOCK_TOKENS
from host.worker.orders import Copy
from host.worker.rules import Rules
from host.worker.runner import Runner
from host.worker.step import Chunk, ChunkResult

MOST_GUESSES = 31
CAUGHT_UP = 8
"""So many tokens are left to the first pass of `guess`, which they hardly slow."""
NO_RULES = Rules.of(SamplingParams())


@dataclass(eq=False)
class Slot:
    """One request's cache. It outlasts the request, for the conversation's next turn."""

    number: int
    salt: str | None
    tokens: list[int] = field(default_factory=list)
    """Those that are in the cache. A recurrent state never holds guesses: a copy of it does."""
    verified: int = 0
    """How many of them are known to be the request's."""
    blocks: list[int] = field(default_factory=list)
    """The same in every attention group."""


def _common(first: Sequence[int], second: Sequence[int], start: int = 0) -> int:
    pairs = enumerate(zip(first[start:], second[start:], strict=False), start)
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


class DraftRunner:
    """Implements `hookspecs.DraftModel`."""

    def __init__(
        self, runner: Runner, layout: CacheLayout, config: Config, vocab_size: int
    ) -> None:
        self._runner, self._vocab_size = runner, vocab_size
        self._kinds = [group.kind for group in layout.groups]
        self._recurrent = "recurrent" in self._kinds
        self._longest = config.max_model_len or 0
        self._budget = config.max_num_batched_tokens
        self._caught_up = min(CAUGHT_UP, self._budget // config.max_num_seqs)
        blocks = min(group.num_blocks for group in layout.groups if group.kind == "attention")
        self._free = list(reversed(range(blocks)))
        self._unused = list(range(config.max_num_seqs))  # The numbers of slots.
        self._slots: OrderedDict[RequestView, Slot] = OrderedDict()  # The latest is last.

    def catch_up(self, requests: Sequence[RequestView], budget: int) -> list[RequestView]:
        ready, chunks, budget = [], {}, min(budget, self._budget)
        for view in requests:
            if not (slot := self._prepare(view)):
                continue
            start, end = len(slot.tokens), len(view.token_ids)
            if end - start > self._caught_up and budget > 0:
                stop = min(end - 1, start + budget)
                chunks[slot] = self._chunk(view, view.token_ids, start, stop, sample=False)
                budget, start = budget - (stop - start), stop
            if end - start <= self._caught_up:
                ready.append(view)
        self._run(chunks)
        return ready

    def guess(self, requests: Sequence[RequestView]) -> Iterator[list[tuple[int, float]]]:
        slots = [self._slots[view] for view in requests]
        texts = [list(view.token_ids) for view in requests]
        for count in range(MOST_GUESSES if requests else 0):
            copied = self._recurrent and count > 0
            if self._recurrent and count == 1:
                for slot in slots:
                    state = 2 * slot.number
                    self._runner.copy(Copy(self._kinds.index("recurrent"), state, state + 1))
            chunks = {}
            for view, slot, text in zip(requests, slots, texts, strict=True):
                start = len(text) - 1 if count else len(slot.tokens)
                chunks[slot] = self._chunk(view, text, start, len(text), True, copied)
            guesses = []
            for text, result in zip(texts, self._run(chunks, keep=not copied), strict=True):
                assert result.token is not None and result.logprobs
                text.append(result.token)
                guesses.append((result.token, math.exp(result.logprobs.logprob)))
            yield guesses

    def _prepare(self, view: RequestView) -> Slot | None:
        """Its slot, cut back to the request's own tokens, and with blocks for every guess."""
        tokens = view.token_ids
        if len(tokens) + MOST_GUESSES > self._longest:
            return None
        if not (slot := self._slots.get(view) or self._adopt(view)):
            return None
        self._slots[view] = slot
        self._slots.move_to_end(view)
        kept = min(_common(slot.tokens, tokens, slot.verified), len(tokens) - 1)
        slot.verified = 0 if self._recurrent and kept < len(slot.tokens) else kept
        del slot.tokens[slot.verified :]
        if max(tokens[slot.verified :]) >= self._vocab_size:
            return None
        missing = math.ceil((len(tokens) + MOST_GUESSES) / BLOCK_TOKENS) - len(slot.blocks)
        for other in [one for one in self._slots if not one.running]:
            if missing > len(self._free):
                self._release(other)
        if missing > len(self._free):
            return None
        slot.blocks += [self._free.pop() for _ in range(missing)]
        return slot

    def _adopt(self, view: RequestView) -> Slot | None:
        """An idle slot that is mostly a prefix of the request, an unused one, or the oldest."""
        salt, tokens = view.request.cache_salt, view.token_ids
        idle = {one: slot for one, slot in self._slots.items() if not one.running}
        shared = {one: _common(s.tokens, tokens) for one, s in idle.items() if s.salt == salt}
        best = max(shared, key=shared.__getitem__, default=None)
        if best and 2 * shared[best] >= len(idle[best].tokens):
            slot = self._slots.pop(best)
            slot.verified = shared[best]
            return slot
        if idle and not self._unused:
            self._release(next(iter(idle)))
        return Slot(self._unused.pop(), salt) if self._unused else None

    def _release(self, view: RequestView) -> None:
        slot = self._slots.pop(view)
        self._free += slot.blocks
        self._unused.append(slot.number)

    def _chunk(
        self,
        view: RequestView,
        tokens: Sequence[int],
        start: int,
        end: int,
        sample: bool,
        copied: bool = False,
    ) -> Chunk:
        slot, request = self._slots[view], view.request
        state = [2 * slot.number + copied]
        tables = [state if kind == "recurrent" else slot.blocks for kind in self._kinds]
        sampling = replace(request.sampling, logprobs=0, logprobs_mode="raw_logprobs")
        prompt = len(request.prompt_token_ids)
        return Chunk(
            tokens, start, end, tables, prompt, sampling, NO_RULES, view.seed, range(0), sample
        )

    def _run(self, chunks: dict[Slot, Chunk], keep: bool = True) -> Sequence[ChunkResult]:
        if not chunks:
            return []
        results = self._runner.lead([*chunks.values()], lambda _: None)()
        for slot, chunk in chunks.items() if keep else ():
            slot.tokens += chunk.tokens[chunk.start : chunk.end]
        return results
