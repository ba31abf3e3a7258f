"""Samples a batch on the device. No branch reads a tensor's values, so the host never waits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from host.ops.device import upload
from host.ops.interface import Sampling


def sample(logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
    best, likeliest = logits.max(1, keepdim=True)
    drawn = [how for how in settings if how.temperature]
    if not drawn:
        return likeliest[:, 0].int()
    vocab = logits.shape[1]
    table = upload(torch.tensor(settings, dtype=torch.float64), logits.device)
    temperature, min_p, top_k, top_p, draw = table.split(1, dim=1)

    weights = ((logits - best) / temperature.float()).exp_()
    weights.masked_fill_(weights < min_p.float(), 0)
    counts = [how.top_k if 0 < how.top_k < vocab else 0 for how in drawn]
    cuts_mass = any(how.top_p < 1 for how in drawn)
    if any(counts) or cuts_mass:
        # Only a row with top-p and no top-k needs the whole vocabulary in order.
        whole = any(how.top_p < 1 and not count for how, count in zip(drawn, counts, strict=True))
        ranked, order = logits.sort(1, descending=True) if whole else logits.topk(max(counts))
        edge = _column(ranked, top_k.long() - 1)
        weights.masked_fill_((logits < edge) & (top_k > 0) & (top_k < vocab), 0)
        if cuts_mass:
            mass = weights.gather(1, order).cumsum(1, dtype=torch.float64)
            wanted = top_p * weights.sum(1, keepdim=True, dtype=torch.float64)
            edge = _column(ranked, torch.searchsorted(mass, wanted))
            weights.masked_fill_((logits < edge) & (top_p < 1), 0)

    mass = weights.cumsum(1, dtype=torch.float64)
    picked = torch.searchsorted(mass, draw * mass[:, -1:], right=True).clamp_(max=vocab - 1)
    return torch.where((temperature > 0) & best.isfinite(), picked, likeliest)[:, 0].int()


def _column(ranked: Tensor, index: Tensor) -> Tensor:
    return ranked.gather(1, index.clamp(0, ranked.shape[1] - 1))
