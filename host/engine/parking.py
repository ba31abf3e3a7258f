"""Takes requests whose clients read slowly out of the scheduler, and puts them back."""

from collections import abc

from hookspecs import GenerateOutput, TokenLogprobs
from host.engine.sequence import Sequence

DRAIN_ALLOWANCE = 2**20
"""How much a drain may add to what slow clients have not read, in logprobs of about 130 bytes."""
OUTPUT_SIZE = 8
"""What an output counts for, apart from its logprobs."""


def count_logprobs(positions: abc.Sequence[TokenLogprobs] | None) -> int:
    return len(positions) * (1 + len(positions[0].top)) if positions else 0


def size_of(output: GenerateOutput) -> int:
    return OUTPUT_SIZE + count_logprobs(output.logprobs) + count_logprobs(output.prompt_logprobs)


class Parking:
    """A parked request frees its blocks, as in a preemption.

    A drain must not wait for a client, so it parks none. Their output is buffered instead, and if
    that grows too large, their requests are aborted.
    """

    def __init__(
        self, dequeue: abc.Callable[[Sequence], None], enqueue: abc.Callable[[Sequence], None]
    ) -> None:
        self.parked: set[Sequence] = set()
        self._behind: set[Sequence] = set()
        self._allowance: int | None = None  # What is left of it, during a drain.
        self._dequeue = dequeue
        self._enqueue = enqueue

    def mark(self, sequence: Sequence, behind: bool) -> None:
        """Say whether an active request's client is behind."""
        (self._behind.add if behind else self._behind.discard)(sequence)
        parks = behind and self._allowance is None
        if parks and sequence not in self.parked:
            self.parked.add(sequence)
            self._dequeue(sequence)
        elif not parks and sequence in self.parked:
            self.parked.remove(sequence)
            self._enqueue(sequence)

    def forget(self, sequence: Sequence) -> None:
        self._behind.discard(sequence)
        self.parked.discard(sequence)

    def drain(self, draining: bool) -> None:
        if draining != (self._allowance is not None):
            self._allowance = DRAIN_ALLOWANCE if draining else None
            for sequence in list(self._behind):
                self.mark(sequence, behind=True)

    def count(self, sequence: Sequence, output: GenerateOutput) -> None:
        if self._allowance is not None and sequence in self._behind:
            self._allowance -= size_of(output)

    def overdrawn(self) -> list[Sequence]:
        """The requests to abort."""
        return list(self._behind) if (self._allowance or 0) < 0 else []
