"""A stored tensor that fills other weights, because its layout is not theirs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from host.models.variants import Sites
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
        sites=partial(_sites, shape, targets, split),
    )


def _split(values: Values, split: Split) -> Sequence[Values]:
    """A quantized matrix stays so, if `split` only deals out whole rows."""
    if isinstance(values, Tensor):
        return split(values)
    if sources := _dealt_rows(values.shape, split):
        return [values.take_rows(one) for one in sources]
    return split(dequantize(values))


def _dealt_rows(shape: tuple[int, ...], split: Split) -> list[Tensor]:
    """Which rows each piece gets, or nothing if `split` does more than deal out whole rows."""
    rows, inputs = (torch.arange(size, dtype=torch.float32) for size in shape)
    if all(
        one.ndim == 2 and one.shape[1] == len(inputs) and bool((one == inputs).all())
        for one in split(inputs.expand(shape))
    ):
        return [one[:, 0].long() for one in split(rows[:, None].expand(shape))]
    return []


def _sites(shape: tuple[int, ...], targets: Sequence[Weight], split: Split) -> Sites | None:
    """A variant's rows are dealt out as the matrix's are, which may be stored transposed."""
    inner = [sites for target in targets if (sites := target.sites())]
    if len(shape) != 2 or len(inner) < len(targets):
        return None
    if not (sources := _dealt_rows(shape, split)):
        sources = _dealt_rows(shape := shape[::-1], lambda values: split(values.T))
    each = [
        site._replace(outputs=rows[site.outputs])
        for rows, sites in zip(sources, inner, strict=False)
        for site in sites.each
    ]
    return Sites(shape, each) if each else None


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
