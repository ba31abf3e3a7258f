"""The inputs and results of a step, between the engine and a worker. They hold no tensors."""

from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from hookspecs import Media, RequestError, SamplingParams, TokenLogprobs
from host.worker.logits import Processors
from host.worker.pooling import Pooling
from host.worker.rules import Rules


class Mask(Struct, frozen=True):
    """What a constraint allows next."""

    bits: bytes
    """One for each token, lowest first."""
    complete: bool
    """Whether the reply may end here. This alone decides about the request's stop tokens."""


class Placed(Struct, frozen=True):
    """A media item, whose placeholders are `tokens[start:end]`."""

    item: Media
    start: int
    end: int
    digest: bytes


class Chunk(Struct, frozen=True):
    """Compute `tokens[start:end]`. It is self-contained: workers keep no per-request state."""

    tokens: Sequence[int]
    start: int
    end: int
    block_ids: Sequence[Sequence[int]]
    """A table for each cache group."""
    prompt_length: int
    sampling: SamplingParams
    rules: Rules
    seed: int
    score: range
    """The positions whose logits give the logprob of the prompt's next token."""
    sample: bool
    """Whether to pick the token after `end`."""
    mask: Mask | None = None
    processors: Processors | None = None
    follows: int | None = None
    """If its one token is not in `tokens` yet: which of the previous step's picks it is.

    Either all of a step's chunks have this, or none.
    """
    saves: Sequence[tuple[int, int]] = ()
    """Checkpoints: a position, and a recurrent block that gets the state at that position.

    Each is above `start` and at most `end`. Without drafts, it is a multiple of the block size.
    """
    drafts: Sequence[Mask | None] = ()
    """For each of its last tokens that is only a guess: the mask of the token that follows it."""
    variant: bytes | None = None
    """The digest of the model's variant that computes it."""
    pooling: Pooling | None = None
    media: Sequence[Placed] = ()
    """All of its sequence's."""

    def sampled(self) -> Sequence["Chunk"]:
        """For each row to sample, the chunk that would end with that row."""
        if not self.drafts:
            return [self] if self.sample else []
        first = self.end - len(self.drafts)
        masks = enumerate([self.mask, *self.drafts], first)
        return [replace(self, end=end, mask=mask, drafts=()) for end, mask in masks]


class ChunkResult(Struct):
    token: int | None = None
    logprobs: TokenLogprobs | None = None
    prompt_logprobs: Sequence[TokenLogprobs] = ()
    error: RequestError | None = None
    """It ends the request, whose token then means nothing."""
    following: Sequence["ChunkResult"] = ()
    """Those of the rows of its drafts, whether or not the guesses were right."""
    pooled: Sequence[float] | None = None
    spoilt: bool = False
    """Whether, beside its `error`, its KV is wrong."""


Pending = Callable[[], Sequence[ChunkResult]]
"""Waits for a step that has been launched, and gives each chunk's result."""
