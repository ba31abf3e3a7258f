"""How much memory the model and the cache may take."""

from collections.abc import Sequence

from hookspecs import Config, ConfigError
from host import machine
from host.models.model import StateGroup
from host.ops.interface import BLOCK_TOKENS

GIB = 2**30
DEFAULT_CACHE_BYTES = 4 * GIB
DEFAULT_CHECKPOINT_BYTES = 2 * GIB


def require_memory(what: str, size: int) -> None:
    if size > (free := machine.free_memory()):
        raise ConfigError(f"{what} needs {size / GIB:.1f} GiB, and {free / GIB:.1f} GiB are free")


def cache_tokens(config: Config, groups: Sequence[StateGroup], local_ranks: int) -> int:
    block_bytes = local_ranks * sum(g.block.nbytes for g in groups if g.kind == "attention")
    affordable = min(DEFAULT_CACHE_BYTES, machine.free_memory() // 2) // block_bytes * BLOCK_TOKENS
    tokens = config.kv_cache_tokens or max(affordable, config.max_model_len or BLOCK_TOKENS)
    require_memory(f"a KV cache of {tokens} tokens", tokens * block_bytes // BLOCK_TOKENS)
    return tokens


def recurrent_states(
    config: Config, groups: Sequence[StateGroup], local_ranks: int, tokens: int
) -> int:
    if not (size := local_ranks * sum(g.block.nbytes for g in groups if g.kind == "recurrent")):
        return 0
    checkpoints = min(DEFAULT_CHECKPOINT_BYTES // size, tokens // BLOCK_TOKENS)
    wanted = config.max_num_seqs + checkpoints * config.enable_prefix_caching
    states = config.recurrent_states or max(min(wanted, machine.free_memory() // 4 // size), 2)
    require_memory(f"a pool of {states} recurrent states", states * size)
    return states
