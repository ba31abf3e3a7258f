"""A stored tensor that fills other weights, because its layout is not theirs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from host.models.weight import FLOATS, Values, Weight, select
from host.ops.quantized import dequantize

Split = Callable[[Tensor], Sequence[Tensor]]


def unpacked(shape: tuple[int, ...], targets: Sequence[Weight], split: Split) -> Weight:
    def load(values: Values) -> None:
        for target, piece in zip(targets, _split(values, split), strict=True):
            target.load(select(piece, target.own))

    readable = all(target.read for target in targets)
    return replace(
        targets[0],
        shape=shape,
        load=load,
        own=(),
        fused=None,
        packed_bytes=0,
        read=partial(_join, shape, targets, split) if readable else None,
        scattered=any(target.own or target.scattered for target in targets),
    )


def _split(values: Values, split: Split) -> Sequence[Values]:
    """A quantized matrix stays so, if `split` only deals out whole rows."""
    if isinstance(values, Tensor):
        return split(values)
    rows, inputs = (torch.arange(size, dtype=torch.float32) for size in values.shape)
    sources = [one[:, 0] for one in split(rows[:, None].expand(values.shape)) if one.ndim == 2]
    if all(
        one.ndim == 2 and one.shape[1] == len(inputs) and bool((one == inputs).all())
        for one in split(inputs.expand(values.shape))
    ):
        return [values.take_rows(one.long()) for one in sources]
    return split(dequantize(values))


def _join(shape: tuple[int, ...], targets: Sequence[Weight], split: Split) -> Tensor:
    """Splitting the elements' numbers shows where each came from."""
    count = math.prod(shape)
    sources = split(torch.arange(count).view(shape))
    seen = torch.zeros(count, dtype=torch.bool)
    for one in sources:
        if one.dtype == torch.int64 and one.min() >= 0 and one.max() < count:
            seen[one] = True
    if not seen.all():
        raise NotImplementedError("its family changes or drops values as it unpacks them")
    whole = torch.zeros(
        count, dtype=torch.float32 if targets[0].dtype in FLOATS else targets[0].dtype
    )
    for target, source in zip(targets, sources, strict=True):
        assert target.read
        whole[source[target.own]] = target.read().to("cpu", whole.dtype)
    return whole.view(shape)
