"""Asks a drafter for guesses, fits them into a step, and decides which samples to keep."""

import logging
import operator
from collections import abc
from functools import partial
from itertools import takewhile
from typing import Any

from hookspecs import Drafter, Metrics
from hookspecs.ops import BLOCK_TOKENS
from host.engine.cache import KVCache
from host.engine.masks import Masks
from host.engine.scheduler import Batch
from host.engine.sequence import Draft, Sequence
from host.plugins.errors import FAULTS
from host.worker.step import ChunkResult, Mask

logger = logging.getLogger(__name__)

MOST_TOKENS = BLOCK_TOKENS - 1
"""Of one draft. A longer chunk cannot save its recurrent state after every row."""
MOST_ROWS = 512
"""Of a step with drafts. Each row has logits as long as the vocabulary."""


def _goes_on(sequence: Sequence, token: int) -> bool:
    """The row before a stop token samples it anyway, and no row follows it."""
    return token not in sequence.stop_ids


class Drafts:
    def __init__(self, cache: KVCache, masks: Masks, metrics: Metrics) -> None:
        self.drafter: Drafter | None = None
        self._cache = cache
        self._masks = masks
        self._drafts = metrics.counter("spec_decode_num_drafts", "Drafts that were verified.")
        self._tokens = metrics.counter("spec_decode_num_draft_tokens", "Their tokens.")
        self._accepted = metrics.counter(
            "spec_decode_num_accepted_tokens", "Those that were right."
        )
        self._by_position = metrics.counter(
            "spec_decode_num_accepted_tokens_per_pos",
            "The same, by place in the draft.",
            ["position"],
        )
        self._failures = metrics.counter("spec_decode_num_failures", "Drafter calls that failed.")

    def use(self, drafter: Drafter, owner: str, vocab_size: int) -> None:
        self.drafter, self._owner, self._vocab_size = drafter, owner, vocab_size
        self._logged: set[type] = set()

    def add_to(self, batch: Batch, token_budget: int) -> None:
        """Drafts take only the tokens and blocks that a step of decodes leaves over."""
        room = min(token_budget, MOST_ROWS) - len(batch.decodes)
        room = room if batch.draft_limit is None else min(room, batch.draft_limit)
        if not self.drafter or batch.kind != "decode" or room <= 0:
            return
        limits = {one: min(one.tokens_left - 1, MOST_TOKENS, room) for one in batch.decodes}
        for sequence, tokens in zip(limits, self._ask(self.drafter, limits), strict=False):
            tokens = list(takewhile(partial(_goes_on, sequence), tokens[:room]))
            masks: abc.Sequence[Mask | None] = [None] * len(tokens)
            if tokens and sequence.constraint:
                masks = self._masks.along(sequence, tokens)
            if masks and (count := self._cache.grow_for_drafts(sequence, len(masks))):
                batch.drafts[sequence] = Draft(tokens[:count], masks[:count])
                room -= count

    def accept(self, draft: Draft, first: ChunkResult) -> list[ChunkResult]:
        """The results up to the first that differs from its guess.

        A later row's error is left to the next step, so that the tokens before it are sent.
        """
        kept = [first]
        for guess, result in zip(draft.tokens, first.following, strict=True):
            if kept[-1].token != guess or first.error or result.error:
                break
            self._by_position.labels(str(len(kept) - 1)).inc()
            kept.append(result)
        self._drafts.inc()
        self._tokens.inc(len(draft.tokens))
        self._accepted.inc(len(kept) - 1)
        return kept

    def _ask(self, drafter: Drafter, limits: abc.Mapping[Sequence, int]) -> list[list[int]]:
        try:
            answer: Any = drafter.propose([one.view for one in limits], list(limits.values()))
            if len(answer) != len(limits):
                raise ValueError(f"it gave {len(answer)} drafts for {len(limits)} requests")
            drafts = [
                [operator.index(token) for token in draft[:limit]]
                for draft, limit in zip(answer, limits.values(), strict=True)
            ]
            if not all(0 <= token < self._vocab_size for draft in drafts for token in draft):
                raise ValueError("it gave a token that is not in the vocabulary")
        except FAULTS as error:
            self._failures.inc()
            if type(error) not in self._logged:  # One that fails once tends to fail at every step.
                self._logged.add(type(error))
                logger.exception("The drafter of %s failed", self._owner)
            return []
        return drafts
