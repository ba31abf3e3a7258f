"""Decides whether a decode step can be launched before the one that it follows has ended."""

from collections import abc

from host.engine.cache import KVCache
from host.engine.scheduler import Batch, Scheduler
from host.engine.sequence import Sequence


def decodes_after(running: abc.Iterable[Sequence], scheduler: Scheduler, cache: KVCache) -> Batch:
    """The next step, if it can only be the same decodes again; otherwise an empty batch.

    If a sequence turns out to have finished, its extra token is discarded. The KV for that token
    lies past the sequence's end, and whatever reuses the block is computed later.
    """
    if scheduler.barrier is not None:
        # A KV load is not ordered after running steps, so none may run when it takes its blocks.
        return Batch()
    if scheduler.prefills and (scheduler.free_slots or scheduler.can_prefill()):
        return Batch()
    rows = {sequence: row for row, sequence in enumerate(running)}
    if not all(sequence in rows and sequence.may_overlap for sequence in scheduler.decoding):
        return Batch()
    going_on = [sequence for sequence in scheduler.decoding if sequence.tokens_left > 1]
    if not all(cache.grow(sequence, 2) == 2 for sequence in going_on):
        return Batch()
    return Batch(dict.fromkeys(going_on, 1), follows={one: rows[one] for one in going_on})
