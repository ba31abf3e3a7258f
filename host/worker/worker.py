"""One rank's worker. It starts its device, plugins, weights and caches, in that order."""

import math
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
import torch
from torch import distributed

from hookspecs import CacheGroup, CacheLayout, Config, ConfigError, EmbeddingProvider, TableSpec
from host import machine
from host.model_files import read_json
from host.models import parse_config
from host.models.model import ModelConfig
from host.ops import select_ops
from host.ops.interface import BLOCK_TOKENS
from host.ops.memory import lazy_zeros
from host.plugins import PluginContext, Services
from host.worker import orders, sizing
from host.worker.calls import Calls
from host.worker.group import join_group
from host.worker.loading import load_model
from host.worker.runner import Runner
from host.worker.transports import open_transports
from host.worker.weights import applied, require_tied


class WorkerContext(PluginContext):
    """Implements `hookspecs.WorkerContext`."""

    device = torch.device("cpu")

    def __init__(self, name: str, services: Services, place: orders.Place, calls: Calls) -> None:
        super().__init__(name, services)
        self.rank, self.world_size = place.rank, place.world_size
        self.local_rank = place.rank % place.local_ranks
        self._calls = calls

    @property
    def tp_group(self) -> distributed.ProcessGroup | None:
        return distributed.group.WORLD if self.world_size > 1 else None

    def expose(self, name: str, function: Callable[..., object]) -> None:
        self._calls.exposed[f"{self._name}.{name}"] = function


class Worker:
    def __init__(self, services: Services, folder: Path, place: orders.Place) -> None:
        config, call = services.config, services.plugins.call
        model_config = parse_config(read_json(folder / "config.json"))
        _require_fit(config, model_config)
        self._calls = Calls()
        contexts = {
            n: WorkerContext(n, services, place, self._calls) for n in services.plugins.names
        }

        for name, context in contexts.items():
            call(name, "host_worker_prepare", worker=context)
        threads = config.threads or max(machine.usable_cores() // place.local_ranks, 1)
        ops = select_ops(config.ops, threads)
        ranks = join_group(place)
        for name, context in contexts.items():
            destroy = partial(call, name, "host_worker_destroy", worker=context)
            call(name, "host_worker_init", worker=context)
            context.defer(destroy)

        def ask(table: TableSpec) -> EmbeddingProvider | None:
            found = services.plugins.ask_one(
                f"the table {table.name}",
                lambda name: call(
                    name, "host_embedding_provider", worker=contexts[name], table=table
                ),
            )
            return found[1] if found else None

        compared = any("host_kv_connector" in hooks for hooks in services.plugins.hooks.values())
        model_config, dtype, model, self._weights = load_model(
            folder, model_config, config, ops, ranks, place, ask, exact_digest=compared
        )
        longest = model_config.max_position_embeddings
        self._kind = f"{model_config} {dtype}"
        common = zlib.crc32(f"{self._kind} {self._weights.digest(split=False)}".encode())
        for rank, theirs in enumerate(everyone := ranks.gather(torch.tensor([common]))):
            if theirs != everyone[0]:
                raise ConfigError(f"ranks 0 and {rank} have loaded different models")

        token = applied.set(self._calls.updates)
        for name, context in contexts.items():
            call(name, "host_model_loaded", worker=context, model=self._weights)
        applied.reset(token)
        require_tied(self._calls.updates)

        def agreed(wanted: int) -> int:
            return min(map(int, ranks.gather(torch.tensor([wanted]))))

        tokens = agreed(sizing.cache_tokens(config, model.state_groups, place.local_ranks))
        states = agreed(
            sizing.recurrent_states(config, model.state_groups, place.local_ranks, tokens)
        )
        blocks = {"attention": math.ceil(tokens / BLOCK_TOKENS), "recurrent": states}
        caches = [
            lazy_zeros((blocks[g.kind], *g.block.shape), g.block.dtype) for g in model.state_groups
        ]
        groups = [CacheGroup(g.name, g.kind, blocks[g.kind]) for g in model.state_groups]

        self.runner = Runner(ops, model, caches)
        self.layout = CacheLayout(BLOCK_TOKENS, groups)
        named = {group.name: cache for group, cache in zip(groups, caches, strict=True)}
        self.transports, self._handshakes = open_transports(
            services.plugins, contexts, self.layout, named
        )
        self.vocab_size = model_config.vocab_size
        self.backend = ops.name
        self.config = msgspec.structs.replace(
            config,
            dtype=str(dtype).removeprefix("torch."),
            device="cpu",
            threads=threads,
            kv_cache_tokens=tokens,
            recurrent_states=states or None,
            max_model_len=config.max_model_len or min(longest, tokens),
        )

    def obey(self, order: orders.Order) -> orders.Answer | None:
        match order:
            case orders.Pass():
                self.runner.follow(order)
                return None
            case orders.Copy():
                self.runner.copy(order)
                return None
            case orders.Invoke():
                return self._calls.invoke(order)
            case orders.Settle(load):
                updates, self._calls.updates = self._calls.updates, []
                for update in updates if load else []:
                    update.load()
                return orders.State(
                    f"{self._kind} {self.backend} {self._weights.digest()}", self._handshakes
                )


def _require_fit(config: Config, model: ModelConfig) -> None:
    if (config.max_model_len or 0) > model.max_position_embeddings:
        raise ConfigError(
            f"--max-model-len {config.max_model_len} exceeds the model's "
            f"{model.max_position_embeddings} positions"
        )
    if model.most_ranks % config.tensor_parallel_size:
        sizes = [str(n) for n in range(1, 65) if model.most_ranks % n == 0]
        raise ConfigError(
            f"--tensor-parallel-size {config.tensor_parallel_size} does not divide this model; "
            + (f"these sizes do: {', '.join(sizes)}" if sizes[1:] else "it runs only on 1 rank")
        )
