"""Refuses what a model's config and index already show cannot be loaded. It reads no weight."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hookspecs import Config, ConfigError
from hookspecs.checkpoints import StoredTensor
from hookspecs.model_files import MissingWeights, read_json
from hookspecs.models import ModelConfig
from hookspecs.ops import Gate
from host.common.model_files import quant_method, without_quantization
from host.models.builder import ModelBuilder
from host.models.parallel import Ranks
from host.ops import select_device
from host.ops.interface import LoadableLinear
from host.ops.reference import ReferenceOps
from host.plugins.manager import Services
from host.worker.calls import Calls
from host.worker.checkpoint import no_place, require_present
from host.worker.family import find_family
from host.worker.loading import refuse_quantizing_twice
from host.worker.orders import Place
from host.worker.poolers import find_poolers, without_missing_head
from host.worker.sizing import Memory
from host.worker.worker import WorkerContext, require_fit

FEWEST_PACKED_BYTES = 0.5
"""Of a quantized weight in memory."""


class Outline(ReferenceOps):
    """Its matrices take no memory."""

    def linear(
        self, inputs: int, parts: Sequence[int], dtype: torch.dtype, *, gate: Gate | None = None
    ) -> LoadableLinear:
        with torch.device("meta"):
            return super().linear(inputs, parts, dtype, gate=gate)


def check_model(services: Services, folder: Path, tensors: Collection[str]) -> None:
    """`tensors` are the names in the index, if there is one."""
    config, plugins, raw = services.config, services.plugins, read_json(folder / "config.json")
    context = partial(WorkerContext, services=services, place=Place(), calls=Calls())

    def is_read_by(name: str) -> bool:
        """A plugin that misses the files would have read them."""
        arguments = {"worker": context(name), "folder": folder, "raw_config": raw}
        try:
            return plugins.call_unguarded(name, "host_checkpoint", **arguments) is not None
        except ConfigError as error:
            if not isinstance(error, MissingWeights):
                raise ConfigError(f"plugin {name}: {error}") from None
        except Exception:  # If it is a bug, the real start reports it.
            pass
        return True

    def ask(name: str) -> Any:
        return plugins.call(name, "host_model_family", worker=context(name), raw_config=plain)

    foreign = any(map(is_read_by, plugins.having("host_checkpoint")))
    plain = without_quantization(raw) if foreign else raw
    try:
        model = find_family(plain, plugins, ask).config
    except ConfigError:
        if plugins.having("host_worker_prepare"):
            return  # That hook, which runs only once, may register the model with transformers.
        raise
    require_fit(config, model)
    refuse_quantizing_twice(config, foreign and bool(quant_method(raw)))

    keys = {name: key for key in tensors if (name := model.weight_name(key))}
    builder = ModelBuilder(Outline(), torch.float16, 1, 1, Ranks())
    builder.stored = dict.fromkeys(keys, StoredTensor((), None))
    if keys and plugins.having("host_pooler"):
        model = without_missing_head(model, keys) or model
    model.build(builder)
    offer = {"builder": builder, "folder": folder}
    find_poolers(plugins, lambda n: plugins.call(n, "host_pooler", worker=context(n), **offer))
    tables = tuple(f"{table.name}." for table in builder.tables)  # Only files tell their form.
    if keys and not foreign:  # A plugin may give the tensors other names.
        _require_names(builder, model, keys, tables)
    weights = (w for name, w in builder.weights.items() if not name.startswith(tables))
    count = sum(math.prod(weight.shape) for weight in weights)
    _require_memory(config, count, packed=foreign or bool(quant_method(raw)))


def _require_names(
    builder: ModelBuilder, model: ModelConfig, keys: Mapping[str, str], tables: tuple[str, ...]
) -> None:
    """A bias that has no place may turn out to be zeros, and a head to be tied."""
    weights = {name: w for name, w in builder.weights.items() if not name.startswith(tables)}
    _, head = model.embedding_names
    for name in sorted(require_present(weights, keys, unread=[head])):
        if not (name.endswith(".bias") or name.startswith(tables)):
            raise no_place(keys[name])


def _require_memory(config: Config, weights: int, packed: bool) -> None:
    """For the least that they can take, since their types are not known yet."""
    each = 1 if config.quantization else 4 if config.dtype == "float32" else 2
    size = int(weights * (FEWEST_PACKED_BYTES if packed else each))
    local_ranks = config.tensor_parallel_size // config.nnodes
    device = select_device(config.device, config.ops, 0, local_ranks)
    memory = Memory(device, local_ranks, config.gpu_memory_utilization)
    memory.require("the model", size // config.tensor_parallel_size)
