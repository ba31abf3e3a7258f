"""Turns logits into tokens and logprobs."""

import hashlib
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hookspecs import RequestError, TokenLogprobs
from host.ops.device import download, upload
from host.ops.interface import HostOps, Sampling
from host.worker.step import Chunk, ChunkResult, Pending

GREEDY_BELOW = 1e-6
GREEDY = Sampling(temperature=0, min_p=0, top_k=0, top_p=1, draw=0)


def draw(seed: int, position: int) -> float:
    """A uniform number in [0, 1) that depends on nothing else, and is exact in float32."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed % 2**64, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


def _shortened(value: float) -> float:
    """Nine digits tell any two float32s apart. With 17, routers that parse JSON change the last."""
    return float(f"{value:.9g}")


def token_logprobs(logprobs: Tensor, token: int, count: int) -> TokenLogprobs:
    own = logprobs[token]
    values, ids = logprobs.topk(min(count, len(logprobs)))
    top = list(zip(ids.tolist(), map(_shortened, values.tolist()), strict=True))
    return TokenLogprobs(_shortened(float(own)), int((logprobs > own).count_nonzero()) + 1, top)


def _places(tokens: Mapping[int, Sequence[int]], vocab: int) -> NDArray[np.int64]:
    """Where each row's tokens are in the flattened logits."""
    return np.concatenate([np.array(ids, np.int64) + row * vocab for row, ids in tokens.items()])


def _adjust(logits: Tensor, chunks: Sequence[Chunk]) -> None:
    """Apply biases and penalties, each to all of the rows that have one."""
    asked, vocab = [chunk.sampling for chunk in chunks], logits.shape[1]

    def send(values: NDArray[Any]) -> Tensor:
        return upload(torch.from_numpy(values), logits.device)

    def spread(setting: str, places: NDArray[np.int64]) -> NDArray[np.float32]:
        return np.array([getattr(p, setting) for p in asked], np.float32)[places // vocab]

    if biases := {row: p.logit_bias for row, p in enumerate(asked) if p.logit_bias}:
        places = _places({row: list(bias) for row, bias in biases.items()}, vocab)
        amounts = [amount for bias in biases.values() for amount in bias.values()]
        logits.view(-1).index_add_(0, send(places), send(np.array(amounts, np.float32)))
    if seen := {
        row: chunks[row].tokens for row, p in enumerate(asked) if p.repetition_penalty != 1
    }:
        places = _places(seen, vocab)
        index, penalty = send(places), send(spread("repetition_penalty", places))
        old = logits.view(-1).index_select(0, index)
        logits.view(-1).index_copy_(0, index, torch.where(old > 0, old / penalty, old * penalty))
    if replies := {
        row: chunk.tokens[chunk.prompt_length :]
        for row, chunk in enumerate(chunks)
        if chunk.sampling.presence_penalty or chunk.sampling.frequency_penalty
    }:
        places, counts = np.unique(_places(replies, vocab), return_counts=True)
        costs = counts * spread("frequency_penalty", places) + spread("presence_penalty", places)
        logits.view(-1).index_add_(0, send(places), send(-costs.astype(np.float32)))


def _bar_early_stops(logits: Tensor, chunks: Sequence[Chunk]) -> None:
    if barred := {
        row: chunk.sampling.stop_token_ids
        for row, chunk in enumerate(chunks)
        if chunk.end - chunk.prompt_length < chunk.sampling.min_tokens
    }:
        places = torch.from_numpy(_places(barred, logits.shape[1]))
        logits.view(-1).index_fill_(0, upload(places, logits.device), -torch.inf)


def constrain(logits: Tensor, chunks: Sequence[Chunk]) -> None:
    """Rule out the tokens that each row's mask does not allow."""
    masks = {row: chunk.mask for row, chunk in enumerate(chunks) if chunk.mask}
    if not masks:
        return
    bits = np.stack([np.frombuffer(mask.bits, np.uint8) for mask in masks.values()])
    barred = np.unpackbits(~bits, axis=1, count=logits.shape[1], bitorder="little").view(bool)
    for tokens, (row, mask) in zip(barred, masks.items(), strict=True):
        tokens[list(chunks[row].sampling.stop_token_ids)] = not mask.complete
    for row, where in zip(masks, upload(torch.from_numpy(barred), logits.device), strict=True):
        logits[row].masked_fill_(where, -torch.inf)


def _restrict(logits: Tensor, chunks: Sequence[Chunk]) -> dict[int, RequestError]:
    """Run plugins' processors, and then the rules that they cannot undo. Returns rows' errors."""
    processed = {row: chunk.processors for row, chunk in enumerate(chunks) if chunk.processors}
    errors: dict[int, RequestError] = {}
    for row, processors in processed.items():
        try:
            processors.apply(chunks[row].tokens[: chunks[row].end], logits[row])
        except RequestError as error:
            errors[row] = error
    _bar_early_stops(logits, chunks)
    constrain(logits, chunks)
    for row, processors in processed.items():
        try:
            processors.require_usable(logits[row])
        except RequestError as error:
            errors.setdefault(row, error)
            logits[row] = 0  # The sampling kernel must not see it.
    return errors


def _settings(chunk: Chunk) -> Sampling:
    p = chunk.sampling
    if p.temperature < GREEDY_BELOW:
        return GREEDY
    return Sampling(p.temperature, p.min_p, p.top_k, p.top_p, draw(chunk.seed, chunk.end))


def sample(ops: HostOps, logits: Tensor, chunks: Sequence[Chunk]) -> tuple[Tensor, Pending]:
    """Pick the token that follows each chunk, on the device. It overwrites `logits`."""
    wanted = any(chunk.sampling.logprobs is not None for chunk in chunks)
    logprobs = ops.log_softmax(logits) if wanted else None
    _adjust(logits, chunks)
    errors = _restrict(logits, chunks)
    picked = ops.sample(logits, [_settings(chunk) for chunk in chunks])
    tokens = download(picked)

    def collect() -> list[ChunkResult]:
        results = []
        for index, token in enumerate(tokens()):
            results.append(ChunkResult(token, error=errors.get(index)))
            if logprobs is not None and (count := chunks[index].sampling.logprobs) is not None:
                results[-1].logprobs = token_logprobs(logprobs[index], token, count)
        return results

    return picked, collect
