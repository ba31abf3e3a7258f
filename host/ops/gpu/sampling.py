"""Sampling and logprobs. A program takes one row, so no row's sums depend on the batch."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from host.ops.device import upload
from host.ops.gpu.common import INFINITY, threshold
from host.ops.interface import Sampling

LARGEST_TILE, WARPS = 8192, 16
SETTINGS = tl.constexpr(len(Sampling._fields))
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _tile(logits, first, VOCAB: tl.constexpr, TILE: tl.constexpr):
    token = first + tl.arange(0, TILE)
    return token, tl.load(logits + token, token < VOCAB, -INFINITY)


@triton.jit
def _weights(x, best, rate, min_p, edge):
    weights = tl.exp2((x - best) * rate)
    return tl.where((x >= edge) & (weights >= min_p), weights, 0)


@triton.jit
def _kept(logits, best, rate, min_p, edge, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """The total weight of the tokens that pass, and the lowest of their logits."""
    total = tl.zeros([TILE], tl.float32)
    lowest = total + INFINITY
    for first in tl.range(0, VOCAB, TILE, num_stages=3):
        _, x = _tile(logits, first, VOCAB, TILE)
        total += _weights(x, best, rate, min_p, edge)
        passes = (x >= edge) & (tl.exp2((x - best) * rate) >= min_p)
        lowest = tl.minimum(lowest, tl.where(passes, x, INFINITY))
    return tl.sum(total, 0), tl.min(lowest, 0)


@triton.jit
def sample_kernel(tokens, edges, logits, settings, VOCAB: tl.constexpr, TILE: tl.constexpr):
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCAB
    highest, likeliest = tl.full([TILE], -INFINITY, tl.float32), tl.zeros([TILE], tl.int32)
    lowest = tl.full([TILE], INFINITY, tl.float32)
    for first in tl.range(0, VOCAB, TILE, num_stages=3):
        token, x = _tile(logits, first, VOCAB, TILE)
        likeliest, highest = (
            tl.where(x > highest, token, likeliest),
            tl.where(x > highest, x, highest),
        )
        lowest = tl.minimum(lowest, tl.where(x > -INFINITY, x, INFINITY))
    best, edge = tl.max(highest, 0), tl.min(lowest, 0)
    picked = tl.min(tl.where(highest == best, likeliest, VOCAB - 1), 0)

    how = settings + row * SETTINGS
    temperature, min_p, top_k = tl.load(how), tl.load(how + 1), tl.load(how + 2)
    top_p, draw = tl.load(how + 3), tl.load(how + 4)
    if (temperature > 0) & (tl.abs(best) < INFINITY):
        rate = LOG2_E / temperature
        if (top_k > 0) & (top_k < VOCAB):
            edge = threshold(logits, VOCAB, edge, best, top_k, best, 0.0, TILE)
        total, edge = _kept(logits, best, rate, min_p, edge, VOCAB, TILE)
        if top_p < 1:
            edge = threshold(logits, VOCAB, edge, best, top_p * total, best, rate, TILE)
            total, edge = _kept(logits, best, rate, min_p, edge, VOCAB, TILE)

        # Sums round differently here, so the pick is the last token that begins before the draw.
        wanted, passed, start, before = draw * total, total * 0, picked * 0, total * 0
        for first in tl.range(0, VOCAB, TILE, num_stages=3):
            weight = tl.sum(
                _weights(_tile(logits, first, VOCAB, TILE)[1], best, rate, min_p, edge), 0
            )
            reached = (weight > 0) & (passed <= wanted)
            start, before = tl.where(reached, first, start), tl.where(reached, passed, before)
            passed += weight
        token, x = _tile(logits, start, VOCAB, TILE)
        weights = _weights(x, best, rate, min_p, edge)
        beyond = (weights > 0) & (before + tl.cumsum(weights, 0) > wanted)
        picked = tl.min(tl.where(beyond, token, tl.max(tl.where(weights > 0, token, 0), 0)), 0)
    tl.store(tokens + row, picked)
    tl.store(edges + row, edge)


@triton.jit
def log_softmax_kernel(out, logits, VOCAB: tl.constexpr, TILE: tl.constexpr):
    offset = tl.program_id(0).to(tl.int64) * VOCAB
    highest, total = tl.full([TILE], -INFINITY, tl.float32), tl.zeros([TILE], tl.float32)
    for first in tl.range(0, VOCAB, TILE, num_stages=3):
        highest = tl.maximum(highest, _tile(logits + offset, first, VOCAB, TILE)[1])
    best = tl.max(highest, 0)
    for first in tl.range(0, VOCAB, TILE, num_stages=3):
        total += tl.exp(_tile(logits + offset, first, VOCAB, TILE)[1] - best)
    level = tl.log(tl.sum(total, 0))
    for first in tl.range(0, VOCAB, TILE, num_stages=3):
        token, x = _tile(logits + offset, first, VOCAB, TILE)
        tl.store(out + offset + token, x - best - level, token < VOCAB)


def _sizes(logits: Tensor) -> dict[str, int]:
    vocab = logits.shape[1]
    return {"VOCAB": vocab, "TILE": min(triton.next_power_of_2(vocab), LARGEST_TILE)}


def sample(logits: Tensor, settings: Sequence[Sampling]) -> tuple[Tensor, Tensor]:
    """Each row's token, and the lowest logit that passed its filters."""
    table = upload(torch.tensor(settings, dtype=torch.float32), logits.device)
    tokens = torch.empty(len(table), dtype=torch.int32, device=logits.device)
    edges = torch.empty(len(table), device=logits.device)
    sample_kernel[(len(table),)](tokens, edges, logits, table, num_warps=WARPS, **_sizes(logits))
    return tokens, edges


def log_softmax(logits: Tensor) -> Tensor:
    out = torch.empty(logits.shape, device=logits.device)
    log_softmax_kernel[(len(out),)](out, logits, num_warps=WARPS, **_sizes(logits))
    return out


def top_in_order(logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Of equal values, the lowest id comes first. torch's own order depends on the batch."""
    bits = logprobs.view(torch.int32).long()
    ranks = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits) * 2**32
    ids = (ranks - torch.arange(bits.shape[1], device=bits.device)).topk(count).indices
    return logprobs.gather(1, ids), ids.int()
