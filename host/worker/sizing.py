"""How much memory the model and the cache may take."""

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


def cache_tokens(config: Config, groups: Sequence[StateGroup], memory: Memory) -> int:
    size, free = _block_bytes(groups, "attention"), memory.free()
    if memory.device == CPU:
        budget = min(DEFAULT_CACHE_BYTES, free // 2) // memory.sharers
    else:
        states = _block_bytes(groups, "recurrent")
        for_states = states * (config.recurrent_states or 0) or (free // 4 if states else 0)
        budget = min(free - for_states, MOST_GPU_TOKENS // BLOCK_TOKENS * size)
    affordable = budget // size * BLOCK_TOKENS
    tokens = config.kv_cache_tokens or max(affordable, config.max_model_len or BLOCK_TOKENS)
    memory.require(f"a KV cache of {tokens} tokens", tokens * size // BLOCK_TOKENS)
    return tokens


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
