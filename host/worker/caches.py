"""Allocates a rank's caches. Every rank has the same numbers of blocks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace
from torch import Tensor

from hookspecs import CacheGroup, CacheLayout, Config, ConfigError
from hookspecs.models import StateGroup
from hookspecs.ops import BLOCK_TOKENS
from host.ops.memory import lazy_zeros
from host.worker import sizing

ENCODER_BUDGET = 1024
"""An encoder has no streams for a long step to delay, so its default is larger."""


class Caches(NamedTuple):
    config: Config
    """With the sizes that were left to the machine."""
    layout: CacheLayout
    pools: list[Tensor]
    """Each with the spare blocks at its end."""

    @property
    def by_name(self) -> dict[str, Tensor]:
        """Without the spare blocks."""
        pairs = zip(self.layout.groups, self.pools, strict=False)  # An encoder has no pools.
        return {group.name: pool[: group.num_blocks] for group, pool in pairs}


def allocate(
    config: Config,
    groups: Sequence[StateGroup],
    memory: sizing.Memory,
    least: Callable[[int], int],
    max_length: int,
    spare: int,
    connectors: bool,
) -> Caches:
    """`least` gives the smallest of the ranks' numbers."""
    tokens, paged = sizing.attention_pools(config, groups, memory, max_length, connectors)
    tokens = least(tokens)
    states = least(sizing.recurrent_states(config, groups, memory, tokens))
    blocks = {g.name: least(paged[g.name]) if g.name in paged else states for g in groups}
    layout = [CacheGroup(g.name, g.kind, blocks[g.name], g.window) for g in groups]
    sizes = {"kv_cache_tokens": tokens, "recurrent_states": states or None}
    return Caches(
        replace(config, max_model_len=min(max_length, tokens), **sizes),
        CacheLayout(BLOCK_TOKENS, layout),
        [
            lazy_zeros((blocks[g.name] + spare, *g.block.shape), g.block.dtype, memory.device)
            for g in groups
        ],
    )


def without_cache(config: Config, max_length: int, default_budget: bool) -> Caches:
    """For an encoder. The scheduler still counts its prompts in blocks, which take no memory."""
    budget = config.max_num_batched_tokens
    if default_budget:
        budget = max(budget, max_length, ENCODER_BUDGET)
    elif budget < max_length:
        raise ConfigError(
            f"an encoder computes a prompt in one step, and --max-num-batched-tokens {budget} is "
            f"below its {max_length} tokens; raise it, or lower --max-model-len"
        )
    config = replace(
        config,
        max_model_len=max_length,
        max_num_batched_tokens=budget,
        kv_cache_tokens=None,
        enable_prefix_caching=False,
    )
    blocks = config.max_num_batched_tokens // BLOCK_TOKENS + config.max_num_seqs
    return Caches(
        config, CacheLayout(BLOCK_TOKENS, [CacheGroup("prompts", "attention", blocks)]), []
    )
