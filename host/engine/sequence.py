"""One request's state inside the engine."""

import hashlib
import secrets
from array import array
from collections import abc
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from hookspecs import FinishReason, GenerateOutput, GenerateRequest, SamplingParams, TokenLogprobs
from hookspecs.ops import BLOCK_TOKENS
from host.engine.media import place
from host.worker.logits import Processors
from host.worker.pooling import Pooling
from host.worker.rules import Rules
from host.worker.step import Chunk, ChunkResult, Mask


class SessionKey(NamedTuple):
    """It includes the salt, so that tenants who choose the same id do not evict each other."""

    id: str
    salt: bytes
    """Its digest, since a session outlasts its request and a salt can take megabytes."""

    @classmethod
    def of(cls, request: GenerateRequest) -> "SessionKey | None":
        if not request.session_id:
            return None
        return cls(request.session_id, hashlib.sha256((request.cache_salt or "").encode()).digest())


class Constraint(Protocol):
    mask: Mask

    def take(self, token: int, is_stop: bool) -> bool:
        """Whether the reply ends with this token. It raises `RequestError` if it cannot go on."""

    def masks_along(self, tokens: abc.Iterable[int]) -> abc.Iterator[Mask]:
        """The mask after each, while they are allowed and do not end the reply.

        The result works on a copy, so any thread may read it, at any time.
        """


class Draft(NamedTuple):
    """Guesses at a sequence's next tokens. They are no part of it until they have been sampled."""

    tokens: abc.Sequence[int] = ()
    masks: abc.Sequence[Mask | None] = ()
    """After each."""


NO_DRAFT = Draft()


def _needs_the_host(sampling: SamplingParams) -> bool:
    """Whether sampling looks at the tokens so far."""
    return bool(
        sampling.presence_penalty
        or sampling.frequency_penalty
        or sampling.repetition_penalty != 1
        or sampling.bad_words_ids
    )


class Sequence:
    """Its progress is `computed`. Prefill, decode, cache hits and preemption only move that."""

    def __init__(
        self,
        ticket: int,
        request: GenerateRequest,
        arrival_time: float,
        constraint: Constraint | None = None,
        processors: Processors | None = None,
        variant: bytes | None = None,
        block_tokens: int = BLOCK_TOKENS,
        pooling: Pooling | None = None,
    ) -> None:
        self.ticket = ticket
        self.request = request
        self.arrival_time = arrival_time
        self.rank = (request.priority, ticket)  # Tickets rise in order of arrival.
        self.session = SessionKey.of(request)
        self.variant = variant  # Its digest. The request's name for it may pass to another.
        self.media = place(request) if request.media else ()
        self.view = SequenceView(self, block_tokens)
        self.tokens = list(request.prompt_token_ids)
        self.prompt_length = len(self.tokens)
        self.computed = 0
        self.block_ids: list[list[int]] = []  # A table for each cache group, while it runs.
        self.slid = 0  # The index of the block that its sliding windows have been moved up to.
        self.cached_tokens: int | None = None  # The cache hit at its first admission.
        self.exporters: list[str] = []  # The plugins that want its prompt's KV.
        self.exported = False
        self.awaits_load = False
        self.ready = True  # False while its constraint's next mask is being computed.
        self.queued = True  # Until its first step.
        self.constraint = constraint
        self._rules = Rules.of(request.sampling)
        self._processors = processors
        self._pooling = pooling
        self.whole = bool(pooling and pooling.bound.whole)
        """Whether its prompt cannot be cut into chunks."""
        self._hashes: list[bytes] = []
        self._prompt_digest = b""
        self.stop_ids = frozenset(request.sampling.stop_token_ids)
        self._prompt_logprobs: list[TokenLogprobs] = []
        scored = request.sampling.prompt_logprobs is not None
        self._unscored = range(self.prompt_length - 1 if scored else 0)
        seed = request.sampling.seed
        self.seed = secrets.randbits(63) if seed is None else seed
        self.may_overlap = not (constraint or processors or _needs_the_host(request.sampling))
        """Whether its next step can be launched before its latest token has reached the CPU."""

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def tokens_left(self) -> int:
        """The most that it may still generate."""
        return (self.request.sampling.max_tokens or 0) + self.prompt_length - len(self.tokens)

    @property
    def reusable_tokens(self) -> int:
        """The longest usable cache hit: up to the first position whose logits are needed."""
        if self._pooling and self._pooling.bound.every_row:
            return 0
        return self._unscored.start if self._unscored else len(self.tokens) - 1

    def block_hashes(self, size: int) -> list[bytes]:
        """For each full block, its end's `digest`."""
        hashes = self._hashes
        for start in range(len(hashes) * size, len(self.tokens) - size + 1, size):
            hashes.append(self._chain(len(hashes), start, start + size))
        return hashes

    def digest(self, end: int, size: int) -> bytes:
        """Of all that decides the KV up to a position: the salt, variant, tokens and media."""
        hashes, (blocks, rest) = self.block_hashes(size), divmod(end, size)
        if rest and end == self.prompt_length:  # Every step asks for this one while it waits.
            self._prompt_digest = self._prompt_digest or self._chain(blocks, end - rest, end)
            return self._prompt_digest
        return hashes[blocks - 1] if blocks and not rest else self._chain(blocks, end - rest, end)

    def _chain(self, blocks: int, start: int, end: int) -> bytes:
        if blocks:
            before = self._hashes[blocks - 1]
        else:
            salt = (self.request.cache_salt or "").encode()
            before = hashlib.blake2s(salt, key=self.variant or b"").digest()
        for one in self.media:
            if start <= one.start < end:
                before = hashlib.blake2s(one.digest, key=before).digest()
        return hashlib.sha256(before + array("i", self.tokens[start:end]).tobytes()).digest()

    def chunk(
        self, count: int, follows: int | None, saves: abc.Sequence[tuple[int, int]], draft: Draft
    ) -> Chunk:
        """With `follows`, its input is the token that the running step samples in that row."""
        start = self.computed + (follows is not None)
        end = start + count + len(draft.tokens)
        sampling, unscored = self.request.sampling, self._unscored
        return Chunk(
            [*self.tokens, *draft.tokens] if draft.tokens else self.tokens,
            start,
            end,
            self.block_ids,
            self.prompt_length,
            sampling,
            self._rules,
            self.seed,
            score=unscored and range(unscored.start, min(unscored.stop, end)),
            sample=end >= len(self.tokens) and sampling.max_tokens != 0,
            mask=self.constraint.mask if self.constraint else None,
            processors=self._processors,
            follows=follows,
            saves=saves,
            drafts=draft.masks,
            variant=self.variant,
            pooling=self._pooling,
            media=self.media,
        )

    def advance(self, count: int, result: ChunkResult) -> GenerateOutput | None:
        """Commit a computed chunk. It gives an output once all of its tokens are computed."""
        self.computed += count
        if result.spoilt:  # Its blocks are about to be cached, where no request may find them.
            self.media = [replace(one, digest=secrets.token_bytes(32)) for one in self.media]
            self._hashes, self._prompt_digest = [], b""
        if result.error:
            raise result.error
        if result.prompt_logprobs:
            self._prompt_logprobs += result.prompt_logprobs
            self._unscored = self._unscored[len(result.prompt_logprobs) :]
        if self.remaining:
            return None
        sampling = self.request.sampling
        first = len(self.tokens) == self.prompt_length
        new = [] if result.token is None else [result.token]
        self.tokens += new
        reason: FinishReason | None = None
        if result.token in self.stop_ids and not self.constraint:
            reason = "stop"
        elif len(self.tokens) - self.prompt_length == sampling.max_tokens:
            reason = "length"
        scored = first and sampling.prompt_logprobs is not None
        return GenerateOutput(
            token_ids=new,
            finish_reason=reason,
            logprobs=[result.logprobs] if result.logprobs else None,
            prompt_logprobs=self._prompt_logprobs if scored else None,
            cached_tokens=(self.cached_tokens or 0) if first else 0,
            pooled=result.pooled,
        )

    def match(self, token: int) -> bool:
        """Whether its constraint ends the reply with this next token. Another thread calls it."""
        assert self.constraint
        return self.constraint.take(token, token in self.stop_ids)


class SequenceView:
    """Implements `hookspecs.RequestView`."""

    __slots__ = ("_block_tokens", "_sequence")

    def __init__(self, sequence: Sequence, block_tokens: int) -> None:
        self._sequence = sequence
        self._block_tokens = block_tokens

    @property
    def request(self) -> GenerateRequest:
        return self._sequence.request

    @property
    def arrival_time(self) -> float:
        return self._sequence.arrival_time

    @property
    def token_ids(self) -> abc.Sequence[int]:
        return self._sequence.tokens

    @property
    def seed(self) -> int:
        return self._sequence.seed

    @property
    def computed_tokens(self) -> int:
        return self._sequence.computed

    @property
    def remaining_tokens(self) -> int:
        return self._sequence.remaining

    @property
    def running(self) -> bool:
        return bool(self._sequence.block_ids)

    def prefix_digest(self, end: int) -> bytes:
        if not 0 <= end <= len(self._sequence.tokens):
            raise ValueError(f"the request has {len(self._sequence.tokens)} tokens, and not {end}")
        return self._sequence.digest(end, self._block_tokens)
