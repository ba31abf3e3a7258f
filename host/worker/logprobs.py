"""Reads a position's logprobs from its logits."""

import math

import numpy as np
import torch
from torch import Tensor

from hookspecs import TokenLogprobs
from host.ops.interface import HostOps, Sampling


def _shortened(value: float) -> float:
    """Nine digits tell any two float32s apart. With 17, routers that parse JSON change the last."""
    return float(f"{value:.9g}")


def token_logprobs(logprobs: Tensor, token: int, count: int) -> TokenLogprobs:
    own = logprobs[token]
    values, ids = logprobs.topk(min(count, len(logprobs)))
    top = [
        (id, _shortened(value))
        for id, value in zip(ids.tolist(), values.tolist(), strict=True)
        if value != -math.inf
    ]
    return TokenLogprobs(_shortened(float(own)), int((logprobs > own).count_nonzero()) + 1, top)


def processed_logprobs(ops: HostOps, logits: Tensor, how: Sampling, token: int) -> Tensor:
    """The distribution that `token` was drawn from. For a greedy pick, temperature is left out."""
    if how.temperature:
        # The kernel rounds differently, so the token that it picked may lie just past the edge.
        edge = min(_least_kept(logits, how), float(logits[token]))
        scaled = (logits - logits.max()) / how.temperature
        logits = scaled.masked_fill(logits < edge, -torch.inf)
    return ops.log_softmax(logits[None])[0]


def _least_kept(logits: Tensor, how: Sampling) -> float:
    """The lowest logit that passes min-p, top-k and top-p."""
    if not how.min_p and how.top_k <= 0 and how.top_p == 1:
        return -math.inf
    best = np.sort(logits.cpu().numpy())[::-1]
    if 0 < how.top_k < len(best):
        best = best[best >= best[how.top_k - 1]]
    weights = np.exp((best - best[0]).astype(np.float64) / how.temperature)
    mass = weights[weights >= how.min_p].cumsum()
    last = np.searchsorted(mass, how.top_p * mass[-1]) if how.top_p < 1 else len(mass) - 1
    return float(best[last])
