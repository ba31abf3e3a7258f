"""Paged attention, in the form in which transformers calls an attention function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from hookhost_transformers_fallback.network import Unsupported

IMPLEMENTATION = "hookhost"
# What a model may pass that does not change attention's result.
HARMLESS = {"position_ids", "use_cache", "dropout", "cache_position", "sliding_window", "is_causal"}


class Call(NamedTuple):
    """What one layer asks of attention."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None
    scale: float | None


class Mask(NamedTuple):
    """Stands in for a causal mask. Some models tell a layer's window in no other way."""

    window: int | None


class Dispatch:
    """transformers gives its attention function only the calling module, so each holds this."""

    attend: Callable[[Call, Tensor], Tensor]
    """Is given each layer's call in turn, with its rows of queries, keys and values."""

    def __init__(self, network: Any) -> None:
        for module in network.modules():
            module.hookhost_dispatch = self


def _mask(local_size: int | None = None, use_vmap: bool = False, **_: object) -> Mask:
    if use_vmap:  # transformers sets this for a mask that the model has added to.
        raise Unsupported("its attention mask is not a plain causal one")
    return Mask(local_size)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    **options: object,
) -> tuple[Tensor, None]:
    """The tensors are [1, heads, rows, head_dim]. Values may be narrower than keys."""
    if not isinstance(attention_mask, Mask):
        raise Unsupported("its attention mask is not a plain causal one")
    if not getattr(module, "is_causal", True) or options.get("is_causal") is False:
        raise Unsupported("its attention is not causal")
    for name, given in options.items():
        if name not in HARMLESS and given is not None and given is not False:
            raise Unsupported(f"its attention takes {name}")
    dim, value_dim = query.shape[3], value.shape[3]
    if value_dim > dim:
        raise Unsupported("its values are wider than its keys")

    heads = torch.cat([query, key, functional.pad(value, (0, dim - value_dim))], dim=1)
    call = Call(query.shape[1], key.shape[1], dim, attention_mask.window, scaling)
    out = module.hookhost_dispatch.attend(call, heads[0].transpose(0, 1).flatten(1).contiguous())
    return out.view(1, len(out), -1, dim)[..., :value_dim].contiguous(), None


transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, _mask)
