"""Checks a variant's matrices against the model, and packs this rank's share of them."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from hookspecs import RequestError
from host.models.variants import Sites, Variant, VariedLinear
from host.models.weight import Weight
from host.ops.low_rank import Factors
from host.ops.quantized import bytes_of


def stage_variant(
    matrices: Mapping[str, tuple[Tensor, Tensor]],
    find: Callable[[str], tuple[str, Weight] | None],
    dtype: torch.dtype,
) -> Variant:
    """`find` gives the model's name and place for a checkpoint's tensor, unless it skips it."""
    digests: dict[str, bytes] = {}
    factors: dict[VariedLinear, dict[int, Factors]] = defaultdict(dict)
    for name, (a, b) in matrices.items():
        if not (found := find(name)):
            continue
        known, place = found
        if known in digests:
            raise RequestError(f"{name} is given twice, under different names")
        sites = _sites(name, place, a, b)
        a, b = _rounded(name, a, b, dtype)
        digests[known] = hashlib.sha256(b"".join([bytes_of(a), bytes_of(b)])).digest()
        for layer, part, outputs, inputs in sites.each:
            factors[layer][part] = layer.pack(part, a[:, inputs], b[outputs])
    if not digests:
        raise RequestError("it changes no weight that this model uses")
    return Variant(hashlib.sha256(repr(sorted(digests.items())).encode()).digest(), dict(factors))


def _sites(name: str, place: Weight, a: Tensor, b: Tensor) -> Sites:
    if not (sites := place.sites()):
        raise RequestError(f"{name} cannot vary: only linear layers can, and no table or expert")
    if not (a.ndim == b.ndim == 2 and 0 < len(a) == b.shape[1]):
        shapes = f"{tuple(a.shape)} and {tuple(b.shape)}"
        raise RequestError(f"the factors of {name} have shapes {shapes}, and share no rank")
    if (shape := (len(b), a.shape[1])) != sites.shape:
        raise RequestError(
            f"the factors of {name} make a matrix of shape {shape}, but the model's is "
            f"{sites.shape}, so they are for another model"
        )
    return sites


def _rounded(name: str, a: Tensor, b: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Powers of two first move from the larger factor to the smaller, for float16's short range."""
    a, b = (one.detach().to("cpu", torch.float32) for one in (a, b))
    shift = (b.abs().amax(0).frexp().exponent - a.abs().amax(1).frexp().exponent) // 2
    a, b = a.ldexp(shift[:, None]).to(dtype), b.ldexp(-shift).to(dtype)
    if not (a.isfinite().all() and b.isfinite().all()):
        raise RequestError(f"the factors of {name} hold NaN, infinity or too large a value")
    return a.contiguous(), b.contiguous()
