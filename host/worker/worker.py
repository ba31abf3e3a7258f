"""One rank's worker. It starts its device, plugins, weights and caches, in that order."""

import json
import logging
import os
import zlib
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any, Literal

import torch
from msgspec.structs import replace
from torch import distributed

from hookspecs import (
    Config,
    ConfigError,
    DraftModel,
    EmbeddingProvider,
    LogitsProcessor,
    MediaEncoder,
    Pooler,
    TableSpec,
)
from hookspecs.model_files import read_json
from hookspecs.models import Builder, ModelConfig
from host.common import machine
from host.common.model_files import without_quantization
from host.ops import select_device, select_ops
from host.ops.device import CPU, synchronize
from host.ops.memory import keep_freed_memory
from host.plugins.errors import BlamedProvider, blame, require_methods
from host.plugins.manager import PluginContext, Services
from host.worker import orders, poolers, sizing
from host.worker.assembly import Assembly
from host.worker.caches import allocate, without_cache
from host.worker.calls import Calls
from host.worker.captured import CapturedSteps
from host.worker.draft_model import DraftRunner
from host.worker.draft_source import Served, find_draft, require_same_size
from host.worker.family import find_family
from host.worker.formats import find_checkpoint
from host.worker.group import barrier, join_group
from host.worker.loading import load_model
from host.worker.media import Embeddings
from host.worker.profiling import gpu_token_budget, profile_step
from host.worker.runner import Runner
from host.worker.transports import open_transports, shards_of
from host.worker.weights import require_tied

logger = logging.getLogger(__name__)


class WorkerContext(PluginContext):
    """Implements `hookspecs.WorkerContext`."""

    def __init__(self, name: str, services: Services, place: orders.Place, calls: Calls) -> None:
        super().__init__(name, services)
        self.served: Served | None = None  # During `host_model_loaded`.
        self.rank, self.local_rank, self.world_size = place.rank, place.local_rank, place.world_size
        self._calls = calls

    @property
    def device(self) -> torch.device:
        return self._calls.device

    @property
    def tp_group(self) -> distributed.ProcessGroup | None:
        return distributed.group.WORLD if self.world_size > 1 else None

    def defer(self, cleanup: Callable[[], object]) -> None:
        super().defer(wraps(cleanup, updated=())(partial(self._calls.on_device, cleanup)))

    def expose(self, name: str, function: Callable[..., object]) -> None:
        self._calls.exposed[f"{self._name}.{name}"] = function

    def open_model(self, name: str, quantization: Literal["int8"] | None = None) -> DraftModel:
        if not (served := self.served):
            raise ConfigError("open_model can be called only in host_model_loaded")
        try:
            services, folder = find_draft(self._services, self._name, name, quantization, served)
            draft = Worker(services, folder, orders.Place(), is_draft=True)
            require_same_size(draft.vocab_size, served.vocab_size)
            if not draft.generates:
                raise ConfigError("it cannot generate text")
        except ConfigError as error:
            raise ConfigError(f"the draft model {name}: {error}") from None
        draft.runner.never_sample(range(served.vocab_size, draft.vocab_size))
        logger.info("Plugin %s drafts with %s", self._name, name)
        return DraftRunner(draft.runner, draft.layout, draft.config, draft.vocab_size)


class Worker:
    @sizing.refusing_what_overflows()
    def __init__(
        self,
        services: Services,
        folder: Path,
        place: orders.Place,
        default_budget: bool = False,
        is_draft: bool = False,
    ) -> None:
        config, self._plugins, self._calls = services.config, services.plugins, Calls()
        self._contexts = {
            name: WorkerContext(name, services, place, self._calls) for name in self._plugins.names
        }
        for name in self._contexts:
            self._call(name, "host_worker_prepare")
        raw = read_json(folder / "config.json")
        ask = partial(self._call, hook="host_checkpoint", folder=folder, raw_config=raw)
        dummy = config.load_format == "dummy"
        checkpoint = None if dummy else find_checkpoint(self._plugins, ask)
        if checkpoint or (dummy and self._plugins.having("host_checkpoint")):
            raw = without_quantization(raw)
        ask = partial(self._call, hook="host_model_family", raw_config=raw)
        self.family = family = find_family(raw, self._plugins, ask)
        require_fit(config, family.config)
        self._require_checkpoint(config)

        threads = config.threads or max(machine.usable_cores() // place.local_ranks, 1)
        device = select_device(config.device, config.ops, place.local_rank, place.local_ranks)
        if device == CPU:  # Threads inherit this, and a page goes to the node that first writes it.
            os.sched_setaffinity(0, machine.node_cores(place.local_rank, place.local_ranks))
        ops = select_ops(
            config.ops,
            threads,
            device,
            checkpoint is None,
            config.batch_invariant,
            config.enforce_eager,
        )
        self._ranks = ranks = join_group(place, device)
        self._calls.device, self._assembly = device, Assembly(place)
        for name, context in self._contexts.items():
            destroy = partial(self._call, name, "host_worker_destroy")
            self._call(name, "host_worker_init")
            context.defer(destroy)
        barrier(ranks)  # Bad weights must not stop a slower rank halfway through its plugins.

        compared = bool(self._plugins.having("host_kv_connector"))
        if default_budget and device != CPU:
            budget = max(self._least(gpu_token_budget(device)), config.max_num_batched_tokens)
            config = replace(config, max_num_batched_tokens=budget)
        if compared and not family.config.causal:
            raise ConfigError("an encoder has no KV cache; leave out the KV connector")
        pooled = self._plugins.having("host_pooler")
        find_poolers = partial(self._find_poolers, folder) if pooled else None
        encodes = self._plugins.having("host_media_encoder") and not is_draft
        find_encoder = partial(self._find_encoder, folder) if encodes else None
        sources = self._find_provider, compared, checkpoint, find_poolers, find_encoder
        loaded = load_model(folder, family, config, ops, ranks, place, *sources)
        model_config, dtype, model, self._weights, *_ = loaded
        self.poolers = poolers.bind(loaded.poolers, model, model_config.causal)
        self.generates = loaded.generates
        self._kind = f"{model_config} {dtype} {config.quantization}"
        self._kind += f" {family.package}" if family.package else ""
        self._kind += f" {checkpoint.package}" if checkpoint else ""
        self.embeddings = None
        encoded = services.metrics.counter("media_encoded", "Images, or tiles of them, encoded.")
        if loaded.encoder:
            self.embeddings = Embeddings(*loaded.encoder, encoded)
            package = self._plugins.classes[loaded.encoder[0]].distribution
            # A family's repr covers only the text model.
            self._kind += f" {package} {json.dumps(raw, sort_keys=True)}"
        self._require_one_model()
        self._announce_model(Served(folder, model_config.vocab_size, threads))
        self.logits_processors = {} if place.rank else self._find_processors()

        lengths = [one.max_length for one in loaded.poolers.values() if one.max_length]
        length = config.max_model_len or min([model_config.max_position_embeddings, *lengths])
        groups = model.state_groups
        if device != CPU and groups:
            profile_step(ops, loaded, config, length)
        elif device == CPU and config.gpu_memory_utilization and not place.rank:
            logger.warning("--gpu-memory-utilization has no effect on a CPU; use --kv-cache-tokens")
        # Other ranks and tables need the host within a step, and its tokens before it.
        alone = ranks.size == 1 and not any(table.needs_host for table in loaded.tables)
        self.overlaps = ops.overlaps and model_config.capturable and alone
        simple = alone and all(group.kind == "attention" for group in groups)
        captures = ops.captures and model_config.capturable and (ops.graphs or simple)
        memory = sizing.Memory(device, place.local_ranks, config.gpu_memory_utilization)
        if groups:
            caches = allocate(
                config, groups, memory, self._least, length, captures, connectors=compared
            )
        else:
            caches, captures = without_cache(config, length, default_budget), False
            keep_freed_memory()
        config, self.layout = caches.config, caches.layout
        variants = self._weights.variants
        captured = CapturedSteps(ops, model, caches.pools, config, variants) if captures else None
        self.runner = Runner(
            ops, model, caches.pools, loaded.tables, variants, captured, self.embeddings
        )
        synchronize(device)  # Transports do not queue behind the zeroing of the caches.
        self.transports, self._handshakes = open_transports(
            self._plugins,
            self._contexts,
            self.layout,
            caches.by_name,
            shards_of(groups, ranks.rank, ranks.size),
        )

        self.vocab_size = model_config.vocab_size
        self.backend, self.progress = ops.name, ops.progress
        self.config = replace(
            config, dtype=str(dtype).removeprefix("torch."), device=device.type, threads=threads
        )

    def obey(self, order: orders.Order) -> orders.Answer | None:
        match order:
            case orders.Pass():
                self.runner.follow(order)
                return None
            case orders.Copy():
                self.runner.copy(order)
                return None
            case orders.Drop(digest):
                self._weights.variants.drop(digest)
                return None
            case orders.Invoke():
                return self._calls.invoke(order, self._weights, self._assembly)
            case orders.Settle(load):
                updates, self._calls.updates = self._calls.updates, []
                for update in updates if load else []:
                    update.load()
                    if update.staged and self.embeddings:
                        self.embeddings.forget()
                digests = self._weights.digest(), self._weights.unsharded_digest()
                own, whole = (f"{self._kind} {self.backend} {digest}" for digest in digests)
                return orders.State(own, whole, self._handshakes, {**self._weights.variants.names})

    def _call(self, name: str, hook: str, **arguments: object) -> Any:
        return self._plugins.call(name, hook, worker=self._contexts[name], **arguments)

    def _find_provider(self, table: TableSpec) -> EmbeddingProvider | None:
        for name in self._plugins.having("host_embedding_provider") if not table.tensors else ():
            raise ConfigError(
                f"plugin {name} reads tables from safetensors files, and this checkpoint holds "
                f"{table.name} in another form; leave the plugin out"
            )
        ask = partial(self._call, hook="host_embedding_provider", table=table)
        found = self._plugins.ask_one(f"the table {table.name}", ask)
        return BlamedProvider(*found) if found else None

    def _find_poolers(self, folder: Path, builder: Builder) -> dict[str, Pooler]:
        ask = partial(self._call, hook="host_pooler", builder=builder, folder=folder)
        return poolers.find_poolers(self._plugins, ask)

    def _find_encoder(self, folder: Path, builder: Builder) -> tuple[str, MediaEncoder] | None:
        ask = partial(self._call, hook="host_media_encoder", builder=builder, folder=folder)
        if found := self._plugins.ask_one("a media encoder", ask):
            require_methods(*found, MediaEncoder)
        return found

    def _find_processors(self) -> dict[str, LogitsProcessor]:
        answers = {name: self._call(name, "host_logits_processor") for name in self._contexts}
        processors = {name: one for name, one in answers.items() if one is not None}
        for name, processor in processors.items():
            require_methods(name, processor, LogitsProcessor)
        return processors

    def _require_checkpoint(self, config: Config) -> None:
        for name in self._plugins.having("host_embedding_provider"):
            if config.load_format == "dummy":
                raise ConfigError(f"plugin {name} reads weight files; drop --load-format dummy")

    def _require_one_model(self) -> None:
        """As far as the config and the weights that every rank holds can tell."""
        common = zlib.crc32(f"{self._kind} {self._weights.digest(split=False)}".encode())
        for rank, theirs in enumerate(everyone := self._ranks.gather(torch.tensor([common]))):
            if theirs != everyone[0]:
                raise ConfigError(f"ranks 0 and {rank} have loaded different models")

    def _announce_model(self, served: Served) -> None:
        """The weights that plugins apply here are loaded by the first `Settle`."""
        updates = self._calls.updates
        with self._assembly.call() as assemble, self._weights.collecting(updates, assemble):
            for name, context in self._contexts.items():
                context.served = served
                self._call(name, "host_model_loaded", model=self._weights)
                context.served = None
                with blame(name, "host_model_loaded"):
                    require_tied(updates)

    def _least(self, wanted: int) -> int:
        return min(map(int, self._ranks.gather(torch.tensor([wanted]))))


def require_fit(config: Config, model: ModelConfig) -> None:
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
