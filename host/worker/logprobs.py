"""Reads logprobs from logits, on the device. Only the few numbers that are asked for leave it."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hookspecs import TokenLogprobs
from host.ops.device import Readback, upload
from host.ops.interface import HostOps, Sampling


def _shortened(value: float) -> float:
    """Nine digits tell any two float32s apart. With 17, routers that parse JSON change the last."""
    return float(f"{value:.9g}")


def take_rows(values: Tensor, rows: Sequence[int]) -> Tensor:
    """The first rows are not copied."""
    if list(rows) == list(range(len(rows))):
        return values if len(rows) == values.shape[0] else values[: len(rows)]
    return values.index_select(0, upload(torch.tensor(rows), values.device))


def token_logprobs(
    ops: HostOps, logprobs: Tensor, tokens: Tensor, counts: Sequence[int], back: Readback
) -> Callable[[], list[TokenLogprobs]]:
    """For each row: its token's, and those of its `count` likeliest."""
    own = logprobs.gather(1, tokens.long()[:, None])
    values, above = back.add(own[:, 0]), back.add((logprobs > own).sum(1, dtype=torch.int32))
    groups = defaultdict(list)  # The order of equal values must not depend on other rows' counts.
    for row, count in enumerate(counts):
        if count:
            groups[min(count, logprobs.shape[1])].append(row)
    tops = [
        (rows, [back.add(part) for part in ops.top(take_rows(logprobs, rows), count)])
        for count, rows in groups.items()
    ]

    def read() -> list[TokenLogprobs]:
        top = {
            row: [(id, _shortened(x)) for id, x in zip(ids, xs, strict=True) if x != -math.inf]
            for rows, (best, best_ids) in tops
            for row, xs, ids in zip(rows, best(), best_ids(), strict=True)
        }
        return [
            TokenLogprobs(_shortened(value), count + 1, top.get(row, []))
            for row, (value, count) in enumerate(zip(values(), above(), strict=True))
        ]

    return read


def processed_logprobs(
    ops: HostOps, logits: Tensor, settings: Sequence[Sampling], tokens: Tensor
) -> Tensor:
    """The distributions that `tokens` were drawn from. A greedy pick's has no temperature."""
    # The kernel rounds differently, so the token that it picked may lie just past the edge.
    edge = ops.least_kept(logits, settings)[:, None].minimum(
        logits.gather(1, tokens.long()[:, None])
    )
    temperature = upload(torch.tensor([[how.temperature or 1.0] for how in settings]), ops.device)
    scaled = (logits - logits.amax(1, keepdim=True)) / temperature
    return ops.log_softmax(scaled.masked_fill_(logits < edge, -torch.inf))
