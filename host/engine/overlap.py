"""Decides whether a decode step can be launched before the one that it follows has ended."""

from collections import abc

from host.engine.cache import KVCache
from host.engine.scheduler import Scheduler
from host.engine.sequence import Sequence
from host.worker.step import Chunk


def decodes_after(
    under_way: abc.Iterable[Sequence], scheduler: Scheduler, cache: KVCache
) -> dict[Sequence, Chunk]:
    """The next step, if it can only be these decodes again. If not, nothing: the scheduler decides.

    One may turn out to have stopped, and its token is then wasted. That leaves no trace, since it
    lies past the sequence's end, and whatever reuses the block is computed later.
    """
    if scheduler.barrier is not None:
        return {}  # A load does not queue behind steps, so none may run when it takes its blocks.
    if scheduler.prefills and (scheduler.free_slots or scheduler.can_prefill()):
        return {}
    rows = {sequence: row for row, sequence in enumerate(under_way)}
    if not all(sequence in rows and sequence.may_overlap for sequence in scheduler.decoding):
        return {}
    going_on = [sequence for sequence in scheduler.decoding if sequence.tokens_left > 1]
    if not all(cache.grow(sequence, ahead=1) for sequence in going_on):
        return {}
    return {sequence: sequence.chunk_after(rows[sequence]) for sequence in going_on}
