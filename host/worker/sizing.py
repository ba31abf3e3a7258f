"""How much memory the model and the cache may take."""

import bisect
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from hookspecs import Config, ConfigError
from hookspecs.models import StateGroup
from hookspecs.ops import BLOCK_TOKENS
from host.common import machine
from host.ops.device import CPU

GIB = 2**30
DEFAULT_CACHE_BYTES = 4 * GIB
DEFAULT_CHECKPOINT_BYTES = 2 * GIB
GPU_MARGIN = 0.08
"""Of a GPU's memory: for captured steps, and for steps that need more than the profiled one."""
MOST_GPU_TOKENS = 2**24
"""A tiny model could have so many blocks that the engine's lists of them would be a burden."""
SLIDING_MEMORY_SHARE = 0.75
"""Of the cache's memory, the most that sliding layers take. The rest is for long contexts."""
SLIDING_PREFIX_SHARE = 0.25
"""Of the cache's tokens, how many the sliding layers have room for beyond the running requests."""


class Memory(NamedTuple):
    """Where a rank's tensors go."""

    device: torch.device
    local_ranks: int
    utilization: float | None = None
    """The share of a GPU's memory that this rank may fill."""

    @property
    def sharers(self) -> int:
        return self.local_ranks if self.device == CPU else 1

    def free(self) -> int:
        if self.device == CPU:
            return machine.free_memory()
        free, total = torch.cuda.mem_get_info(self.device)
        free -= int(GPU_MARGIN * total)
        if self.utilization:
            free = min(
                free, int(self.utilization * total) - torch.cuda.memory_reserved(self.device)
            )
        return max(free, 0)

    def require(self, what: str, size: int) -> None:
        """`size` is one rank's."""
        if (size := size * self.sharers) > (free := self.free()):
            where = "" if self.device == CPU else f" on {self.device}"
            if where and self.utilization:
                where += f" within --gpu-memory-utilization {self.utilization:g}"
            raise ConfigError(
                f"{what} needs {size / GIB:.1f} GiB, and {free / GIB:.1f} GiB are free{where}"
            )


@contextmanager
def refusing_what_overflows() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise ConfigError(
            "the model, a step and the caches do not fit the GPU's free memory; lower "
            "--max-num-batched-tokens, --max-num-seqs or --kv-cache-tokens, or use more GPUs"
        ) from None


def _block_bytes(groups: Sequence[StateGroup], kind: str) -> int:
    return sum(group.block.nbytes for group in groups if group.kind == kind)


def _cache_budget(config: Config, groups: Sequence[StateGroup], memory: Memory) -> int:
    """The bytes that one rank's attention groups may take."""
    free, states = memory.free(), _block_bytes(groups, "recurrent")
    if memory.device == CPU and not config.kv_cache_tokens:
        return min(DEFAULT_CACHE_BYTES, free // 2) // memory.sharers
    for_states = states * (config.recurrent_states or 0) or (free // 4 if states else 0)
    return free // memory.sharers - for_states


def _sliding_blocks(config: Config, window: int, blocks: int, affordable: int) -> int:
    """Beside full pools of `blocks`. One request's window and a step's tokens always fit."""
    each = math.ceil(window / BLOCK_TOKENS) + 2  # It spans one more, and a step may begin another.
    step = math.ceil(config.max_num_batched_tokens / BLOCK_TOKENS)
    prefixes = int(SLIDING_PREFIX_SHARE * blocks) * config.enable_prefix_caching
    wanted = config.max_num_seqs * each + step + prefixes
    return min(blocks, max(min(wanted, affordable), each + step))


def attention_pools(
    config: Config, groups: Sequence[StateGroup], memory: Memory, max_length: int, connectors: bool
) -> tuple[int, dict[str, int]]:
    """The cache's size in tokens, and each attention group's number of blocks.

    A sliding group gets fewer than a full one, unless `connectors` may lease whole prompts.
    """
    paged = [group for group in groups if group.kind == "attention"]
    windows = {g.name: g.window for g in paged if g.window and g.window < max_length}
    if connectors or len(windows) == len(paged):
        windows = {}
    budget = _cache_budget(config, groups, memory)
    sliding_bytes = sum(group.block.nbytes for group in paged if group.name in windows)
    affordable = int(SLIDING_MEMORY_SHARE * budget) // max(sliding_bytes, 1)

    def pools(tokens: int) -> dict[str, int]:
        blocks = math.ceil(tokens / BLOCK_TOKENS)
        return {group.name: blocks for group in paged} | {
            name: _sliding_blocks(config, window, blocks, affordable)
            for name, window in windows.items()
        }

    def size(tokens: int) -> int:
        return sum(pools(tokens)[group.name] * group.block.nbytes for group in paged)

    most = sys.maxsize if memory.device == CPU else MOST_GPU_TOKENS
    fitting = bisect.bisect_right(range(1, most + 1), budget, key=size)
    tokens = config.kv_cache_tokens or max(fitting, config.max_model_len or BLOCK_TOKENS)
    memory.require(f"a KV cache of {tokens} tokens", size(tokens))
    return tokens, pools(tokens)


def recurrent_states(
    config: Config, groups: Sequence[StateGroup], memory: Memory, tokens: int
) -> int:
    if not (size := memory.sharers * _block_bytes(groups, "recurrent")):
        return 0
    checkpoints = min(DEFAULT_CHECKPOINT_BYTES // size, tokens // BLOCK_TOKENS)
    wanted = config.max_num_seqs + checkpoints * config.enable_prefix_caching
    states = config.recurrent_states or max(min(wanted, memory.free() // 4 // size), 2)
    memory.require(f"a pool of {states} recurrent states", states * size // memory.sharers)
    return states
