"""Turns logits into tokens and logprobs."""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hookspecs import TokenLogprobs
from host.ops.device import download, upload
from host.ops.interface import Ops, Sampling
from host.worker.step import Chunk, ChunkResult, Pending

GREEDY_BELOW = 1e-6


def draw(seed: int, position: int) -> float:
    """A uniform number in [0, 1) that depends on nothing else, and is exact in float32."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed % 2**64, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


def _shortened(value: float) -> float:
    """Nine digits tell any two float32s apart. With 17, routers that parse JSON change the last."""
    return float(f"{value:.9g}")


def describe_odds(logprobs: Tensor, token: int, count: int) -> TokenLogprobs:
    own = logprobs[token]
    values, ids = logprobs.topk(min(count, len(logprobs)))
    top = list(zip(ids.tolist(), map(_shortened, values.tolist()), strict=True))
    return TokenLogprobs(_shortened(float(own)), int((logprobs > own).count_nonzero()) + 1, top)


def _count(tokens: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
    ids, counts = np.unique(np.array(tokens, np.int64), return_counts=True)
    return upload(torch.from_numpy(ids), device), upload(torch.from_numpy(counts), device)


def _adjust(logits: Tensor, chunk: Chunk) -> None:
    """Apply one request's bias, penalties and minimum length."""
    params, device = chunk.sampling, logits.device
    if params.logit_bias:
        ids = upload(torch.tensor(list(params.logit_bias)), device)
        logits[ids] += upload(torch.tensor(list(params.logit_bias.values())), device)
    if (penalty := params.repetition_penalty) != 1:
        ids, _ = _count(chunk.tokens, device)
        seen = logits[ids]
        logits[ids] = torch.where(seen > 0, seen / penalty, seen * penalty)
    if params.presence_penalty or params.frequency_penalty:
        ids, counts = _count(chunk.tokens[chunk.prompt_length :], device)
        logits[ids] -= counts * params.frequency_penalty + params.presence_penalty
    if params.stop_token_ids and chunk.end - chunk.prompt_length < params.min_tokens:
        logits.index_fill_(0, upload(torch.tensor(params.stop_token_ids), device), -torch.inf)


def sample(ops: Ops, logits: Tensor, chunks: Sequence[Chunk]) -> tuple[Tensor, Pending]:
    """Pick the token that follows each chunk, on the device. It overwrites `logits`."""
    wanted = any(chunk.sampling.logprobs is not None for chunk in chunks)
    logprobs = ops.log_softmax(logits) if wanted else None
    settings = []
    for row, chunk in zip(logits, chunks, strict=True):
        _adjust(row, chunk)
        p = chunk.sampling
        temperature = p.temperature if p.temperature >= GREEDY_BELOW else 0
        settings.append(
            Sampling(temperature, p.min_p, p.top_k, p.top_p, draw(chunk.seed, chunk.end))
        )
    picked = ops.sample(logits, settings)
    tokens = download(picked)

    def collect() -> list[ChunkResult]:
        results = []
        for index, token in enumerate(tokens()):
            results.append(ChunkResult(token))
            if logprobs is not None and (count := chunks[index].sampling.logprobs) is not None:
                results[-1].logprobs = describe_odds(logprobs[index], token, count)
        return results

    return picked, collect
