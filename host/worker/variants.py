"""Checks a variant's matrices against the model, and packs this rank's share of them."""

import hashlib
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from hookspecs import RequestError
from host.models.variants import Sites, Variant, VariedLinear
from host.models.weight import Weight
from host.ops.interface import HostOps
from host.ops.low_rank import Factors
from host.ops.memory import lazy_zeros
from host.ops.quantized import bytes_of


def stage_variant(
    matrices: Mapping[str, tuple[Tensor, Tensor]],
    find: Callable[[str], tuple[str, Weight] | None],
    places: Iterable[Weight],
    ops: HostOps,
) -> Variant:
    """`find` gives the model's name and place for a checkpoint's tensor, unless it skips it.

    The factors are laid out in the order of `places`, which lets a kernel prefetch the next ones.
    """
    digests: dict[str, bytes] = {}
    packed: dict[tuple[VariedLinear, int], Factors] = {}
    # In bfloat16, the factors would be eight times less exact.
    dtype = torch.float32 if ops.dtype == torch.float32 else torch.float16
    found = [(*one, name) for name in matrices if (one := find(name))]
    order = {id(place): at for at, place in enumerate(places)}
    for known, place, name in sorted(found, key=lambda one: order[id(one[1])]):
        a, b = matrices[name]
        if known in digests:
            raise RequestError(f"{name} is given twice, under different names")
        sites = _sites(name, place, a, b)
        a, b = _rounded(name, a, b, dtype)
        digests[known] = hashlib.sha256(b"".join([bytes_of(a), bytes_of(b)])).digest()
        for layer, part, outputs, inputs in sites.each:
            # The last rank's share of a vocabulary is padded.
            own = functional.pad(b[outputs], (0, 0, 0, layer.parts[part] - len(b[outputs])))
            packed[layer, part] = Factors.of(a[:, inputs], own, ops.factor_panel)
    if not digests:
        raise RequestError("it changes no weight that this model uses")
    digest = hashlib.sha256(repr(sorted(digests.items())).encode()).digest()
    return Variant(digest, _in_one_piece(packed, dtype, ops.device))


def _in_one_piece(
    packed: Mapping[tuple[VariedLinear, int], Factors], dtype: torch.dtype, device: torch.device
) -> dict[VariedLinear, dict[int, Factors]]:
    """On huge pages they are read faster, and their memory is given back whole."""
    sizes = [len(one.values) for one in packed.values()]
    pieces = lazy_zeros((sum(sizes),), dtype, device).split(sizes)
    factors: dict[VariedLinear, dict[int, Factors]] = {}
    for ((layer, part), (values, rank)), piece in zip(packed.items(), pieces, strict=True):
        factors.setdefault(layer, {})[part] = Factors(piece.copy_(values), rank)
    return factors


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
