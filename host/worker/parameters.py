"""Reads a checkpoint's tensor back from the live layers."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from hookspecs import RequestError
from hookspecs.models import Fused
from host.models.weight import Weight, within
from host.worker.assembly import Assemble


def read_parameter(name: str, parts: Sequence[tuple[Weight, Fused]], assemble: Assemble) -> Tensor:
    """`parts` are the weights in the tensor, and where each lies."""
    if not parts:
        raise RequestError(f"{name} cannot be read: the model does not use it")
    places = [place for place, _ in parts]
    if any(place.provided for place in places):
        raise RequestError(f"{name} cannot be read: it is held by a plugin")
    quantized = any(place.quantized or place.packed_bytes for place in places)
    whole = torch.zeros(parts[0][1].shape, dtype=torch.float32 if quantized else places[0].dtype)
    try:
        for place, part in parts:
            if not place.read:
                raise NotImplementedError("its family stores it, and gave the builder no `read`")
            cast(Tensor, within(whole, part))[place.own] = place.read().to("cpu", whole.dtype)
    except NotImplementedError as reason:
        raise RequestError(f"{name} cannot be read: {reason}") from None
    if any(place.own or place.scattered for place in places):
        assemble(name, whole)
    return whole
