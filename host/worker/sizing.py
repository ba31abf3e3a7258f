"""How much memory the model and the cache may take."""

from collections.abc import Sequence

from hookspecs import Config, ConfigError
from host import machine
from host.models.model import StateGroup
from host.ops.interface import BLOCK_TOKENS

GIB = 2**30
DEFAULT_CACHE_BYTES = 4 * GIB


def require_memory(what: str, size: int) -> None:
    if size > (free := machine.free_memory()):
        raise ConfigError(f"{what} needs {size / GIB:.1f} GiB, and {free / GIB:.1f} GiB are free")


def cache_tokens(config: Config, groups: Sequence[StateGroup], local_ranks: int) -> int:
    block_bytes = local_ranks * sum(g.block.nbytes for g in groups if g.kind == "attention")
    affordable = min(DEFAULT_CACHE_BYTES, machine.free_memory() // 2) // block_bytes * BLOCK_TOKENS
    tokens = config.kv_cache_tokens or max(affordable, config.max_model_len or BLOCK_TOKENS)
    require_memory(f"a KV cache of {tokens} tokens", tokens * block_bytes // BLOCK_TOKENS)
    return tokens
