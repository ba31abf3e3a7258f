"""Turns logits into tokens and logprobs."""

import hashlib
import math
import struct
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hookspecs import RequestError
from host.ops.device import Readback, upload
from host.ops.interface import HostOps, Sampling
from host.worker.logprobs import processed_logprobs, take_rows, token_logprobs
from host.worker.step import Chunk, ChunkResult, Pending

GREEDY_BELOW = 1e-6
PROCESSED = "processed_logprobs"
GREEDY = Sampling(temperature=0, min_p=0, top_k=0, top_p=1, draw=0)
NOTHING_LEFT = (
    "no token is left to sample; allowed_token_ids, bad_words, min_tokens and the constraint "
    "must leave at least one"
)


def draw(seed: int, position: int) -> float:
    """A uniform number in [0, 1) that depends on nothing else, and is exact in float32."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed % 2**64, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


def _places(tokens: Mapping[int, Sequence[int]], vocab: int) -> NDArray[np.int64]:
    """Where each row's tokens are in the flattened logits."""
    return np.concatenate([np.asarray(ids, np.int64) + row * vocab for row, ids in tokens.items()])


def _adjust(logits: Tensor, chunks: Sequence[Chunk]) -> None:
    """Apply biases and penalties, each to all of the rows that have one."""
    asked, vocab = [chunk.sampling for chunk in chunks], logits.shape[1]

    def send(values: NDArray[Any]) -> Tensor:
        return upload(torch.from_numpy(values), logits.device)

    def spread(setting: str, places: NDArray[np.int64]) -> NDArray[np.float32]:
        return np.array([getattr(p, setting) for p in asked], np.float32)[places // vocab]

    if biased := {row: c.rules.biased for row, c in enumerate(chunks) if c.rules.biased}:
        amounts = np.concatenate([chunks[row].rules.biases for row in biased])
        logits.view(-1).index_add_(0, send(_places(biased, vocab)), send(amounts))
    if seen := {
        row: chunk.tokens[: chunk.end]
        for row, chunk in enumerate(chunks)
        if chunk.sampling.repetition_penalty != 1
    }:
        places = _places(seen, vocab)
        index, penalty = send(places), send(spread("repetition_penalty", places))
        old = logits.view(-1).index_select(0, index)
        logits.view(-1).index_copy_(0, index, torch.where(old > 0, old / penalty, old * penalty))
    if replies := {
        row: chunk.tokens[chunk.prompt_length : chunk.end]
        for row, chunk in enumerate(chunks)
        if chunk.sampling.presence_penalty or chunk.sampling.frequency_penalty
    }:
        places, counts = np.unique(_places(replies, vocab), return_counts=True)
        costs = counts * spread("frequency_penalty", places) + spread("presence_penalty", places)
        logits.view(-1).index_add_(0, send(places), send(-costs.astype(np.float32)))


def _ban(logits: Tensor, chunks: Sequence[Chunk]) -> set[int]:
    """Apply `min_tokens`, bad words and `allowed_token_ids`. Returns the rows that it changed."""
    banned: dict[int, Sequence[int]] = {}
    allowed: dict[int, Sequence[int]] = {}
    for row, chunk in enumerate(chunks):
        rules = chunk.rules
        early = chunk.end - chunk.prompt_length < chunk.sampling.min_tokens
        if early or rules.bad_endings:
            ids = rules.banned_after(chunk.tokens[chunk.prompt_length : chunk.end])
            banned[row] = ids + rules.stops if early else ids
        if rules.allowed:
            allowed[row] = rules.allowed

    def places(tokens: Mapping[int, Sequence[int]]) -> Tensor:
        return upload(torch.from_numpy(_places(tokens, logits.shape[1])), logits.device)

    if allowed:
        kept = logits.view(-1).index_select(0, index := places(allowed))
        for row in allowed:
            logits[row].fill_(-torch.inf)
        logits.view(-1).index_copy_(0, index, kept)
    if banned:
        logits.view(-1).index_fill_(0, places(banned), -torch.inf)
    return {*banned, *allowed}


def constrain(logits: Tensor, chunks: Sequence[Chunk]) -> None:
    """Rule out the tokens that each row's mask does not allow."""
    masks = {row: chunk.mask for row, chunk in enumerate(chunks) if chunk.mask}
    if not masks:
        return
    bits = np.stack([np.frombuffer(mask.bits, np.uint8) for mask in masks.values()])
    barred = np.unpackbits(~bits, axis=1, count=logits.shape[1], bitorder="little").view(bool)
    for tokens, (row, mask) in zip(barred, masks.items(), strict=True):
        tokens[np.asarray(chunks[row].rules.stops)] = not mask.complete
    for row, where in zip(masks, upload(torch.from_numpy(barred), logits.device), strict=True):
        logits[row].masked_fill_(where, -torch.inf)


def _restrict(
    logits: Tensor, chunks: Sequence[Chunk], unknown: Tensor | None, back: Readback
) -> Callable[[], dict[int, RequestError]]:
    """Run plugins' processors, and then the rules that they cannot undo. Gives rows' errors."""
    errors: dict[int, RequestError] = {}
    for row, chunk in enumerate(chunks):
        try:
            if chunk.processors:
                chunk.processors.apply(chunk.tokens[: chunk.end], logits[row])
        except RequestError as error:
            errors[row] = error
    if unknown is not None:
        logits.index_fill_(1, unknown, -torch.inf)
    changed = _ban(logits, chunks)
    constrain(logits, chunks)
    doubtful = [  # `min_tokens` alone is known to leave a token.
        row
        for row, c in enumerate(chunks)
        if c.processors or (row in changed and (c.rules.allowed or c.rules.bad_endings or c.mask))
    ]
    if not doubtful:
        return lambda: errors
    highest = take_rows(logits, doubtful).amax(1)
    for row, unusable in zip(doubtful, ~highest.isfinite(), strict=True):
        logits[row].masked_fill_(unusable, 0)  # The sampling kernel must not see it.
    fetched = back.add(highest)

    def read() -> dict[int, RequestError]:
        for row, best in zip(doubtful, fetched(), strict=True):
            if (processors := chunks[row].processors) and not math.isfinite(best):
                errors.setdefault(row, processors.unusable(best))
            elif best == -math.inf:
                errors[row] = RequestError(NOTHING_LEFT)
        return errors

    return read


def _settings(chunk: Chunk) -> Sampling:
    p = chunk.sampling
    if p.temperature < GREEDY_BELOW:
        return GREEDY
    return Sampling(p.temperature, p.min_p, p.top_k, p.top_p, draw(chunk.seed, chunk.end))


def sample(
    ops: HostOps,
    logits: Tensor,
    chunks: Sequence[Chunk],
    back: Readback,
    unknown: Tensor | None = None,
) -> tuple[Tensor, Pending]:
    """Pick the token that follows each chunk, on the device. It overwrites `logits`.

    The results can be read once `back` has arrived. `unknown` are ids that the tokenizer lacks.
    """
    wanting: defaultdict[str, dict[int, int]] = defaultdict(dict)  # By mode, each row's count.
    for row, chunk in enumerate(chunks):
        if (count := chunk.sampling.logprobs) is not None:
            wanting["processed" if chunk.sampling.logprobs_mode == PROCESSED else "raw"][row] = (
                count
            )
    logprobs = {}
    if "raw" in wanting:
        logprobs["raw"] = ops.log_softmax(take_rows(logits, [*wanting["raw"]]))
    _adjust(logits, chunks)
    errors = _restrict(logits, chunks, unknown, back)
    settings = [_settings(chunk) for chunk in chunks]
    picked = ops.sample(logits, settings)
    tokens, readers = back.add(picked), []
    for mode, counts in wanting.items():
        own = take_rows(picked, rows := [*counts])
        if mode == "processed":
            hows = [settings[row] for row in rows]
            logprobs[mode] = processed_logprobs(ops, take_rows(logits, rows), hows, own)
        readers.append((rows, token_logprobs(ops, logprobs[mode], own, [*counts.values()], back)))

    def collect() -> list[ChunkResult]:
        results = [ChunkResult(token) for token in tokens()]
        for rows, read in readers:
            for row, found in zip(rows, read(), strict=True):
                results[row].logprobs = found
        for row, error in errors().items():
            results[row].error = error
        return results

    return picked, collect
