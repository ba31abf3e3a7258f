"""Starts a worker: device, plugins, weights and caches, in that order."""

import math
from functools import partial
from pathlib import Path

import msgspec
import torch

from hookspecs import Config, ConfigError
from host import machine
from host.model_files import read_json
from host.models import parse_config
from host.models.model import Builder, StateGroup
from host.ops import select_ops
from host.ops.interface import BLOCK_TOKENS
from host.ops.memory import lazy_zeros
from host.plugins import PluginContext, Services
from host.worker.checkpoint import Checkpoint
from host.worker.runner import Runner
from host.worker.step import CacheGroup, CacheLayout

GIB = 2**30
DEFAULT_CACHE_BYTES = 4 * GIB


class WorkerContext(PluginContext):
    """Implements `hookspecs.WorkerContext`."""

    rank = 0
    world_size = 1
    device = torch.device("cpu")


class Worker:
    def __init__(self, services: Services, folder: Path) -> None:
        config = services.config
        model_config = parse_config(read_json(folder / "config.json"))
        longest = model_config.max_position_embeddings
        if (config.max_model_len or 0) > longest:
            raise ConfigError(
                f"--max-model-len {config.max_model_len} exceeds the model's {longest} positions"
            )
        threads = config.threads or machine.usable_cores()
        ops = select_ops(config.ops, threads)
        _start_plugins(services)

        checkpoint = Checkpoint(folder)
        if model_config.tie_word_embeddings and checkpoint.has_own_head():
            model_config = msgspec.structs.replace(model_config, tie_word_embeddings=False)
        dtype = checkpoint.dtype() if config.dtype == "auto" else getattr(torch, config.dtype)
        builder = Builder(ops, dtype, config.max_model_len or longest)
        model = model_config.build(builder)
        size = sum(math.prod(weight.shape) for weight in builder.weights.values()) * dtype.itemsize
        _require_memory("the model", size)
        checkpoint.load_into(builder.weights)

        tokens = _cache_tokens(config, [g for g in model.state_groups if g.kind == "attention"])
        blocks = {"attention": math.ceil(tokens / BLOCK_TOKENS), "recurrent": config.max_num_seqs}
        caches = [
            lazy_zeros((blocks[g.kind], *g.block.shape), g.block.dtype) for g in model.state_groups
        ]
        groups = [CacheGroup(g.name, g.kind, blocks[g.kind]) for g in model.state_groups]

        self.run = Runner(ops, model, caches).run
        self.layout = CacheLayout(BLOCK_TOKENS, groups)
        self.vocab_size = model_config.vocab_size
        self.backend = ops.name
        self.config = msgspec.structs.replace(
            config,
            dtype=str(dtype).removeprefix("torch."),
            device="cpu",
            threads=threads,
            kv_cache_tokens=tokens,
            max_model_len=config.max_model_len or min(longest, tokens),
        )


def _start_plugins(services: Services) -> None:
    for name in services.plugins.names:
        context = WorkerContext(name, services)
        call = partial(services.plugins.call, name, worker=context)
        call("host_worker_init")
        context.defer(partial(call, "host_worker_destroy"))


def _require_memory(what: str, size: int) -> None:
    if size > (free := machine.free_memory()):
        raise ConfigError(f"{what} needs {size / GIB:.1f} GiB, and {free / GIB:.1f} GiB are free")


def _cache_tokens(config: Config, groups: list[StateGroup]) -> int:
    block_bytes = sum(group.block.nbytes for group in groups)
    affordable = min(DEFAULT_CACHE_BYTES, machine.free_memory() // 2) // block_bytes * BLOCK_TOKENS
    tokens = config.kv_cache_tokens or max(affordable, config.max_model_len or BLOCK_TOKENS)
    _require_memory(f"a KV cache of {tokens} tokens", tokens * block_bytes // BLOCK_TOKENS)
    return tokens
