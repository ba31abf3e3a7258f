"""Builds a model, and fills it from its checkpoint."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch

from hookspecs import Config, ConfigError, MediaEncoder, Pooler
from hookspecs.checkpoints import Checkpoint
from hookspecs.models import Builder, ModelConfig, Network
from hookspecs.tensor_files import TensorFiles
from host.models.builder import ModelBuilder
from host.models.parallel import Ranks
from host.models.table import EmbeddingTable
from host.ops.interface import HostOps
from host.plugins.errors import BlamedNetwork, blame_network
from host.worker import dummy, sizing
from host.worker.checkpoint import Reader
from host.worker.family import Family
from host.worker.offload import Ask, provide
from host.worker.orders import Place
from host.worker.poolers import without_missing_head
from host.worker.precision import choose_precision, require_kernels
from host.worker.weights import Weights

logger = logging.getLogger(__name__)


class Loaded(NamedTuple):
    config: ModelConfig
    """With `tie_word_embeddings` as the checkpoint has it."""
    dtype: torch.dtype
    model: Network
    weights: Weights
    tables: Sequence[EmbeddingTable]
    poolers: Mapping[str, Pooler]
    generates: bool
    encoder: tuple[str, MediaEncoder] | None
    """With its plugin's name."""


def refuse_quantizing_twice(config: Config, quantized: bool) -> None:
    if quantized and config.quantization:
        raise ConfigError("the checkpoint is quantized already; leave out --quantization")


def load_model(
    folder: Path,
    family: Family,
    config: Config,
    ops: HostOps,
    ranks: Ranks,
    place: Place,
    ask: Ask = lambda _: None,
    exact_digest: bool = True,
    given: Checkpoint | None = None,
    find_poolers: Callable[[Builder], Mapping[str, Pooler]] | None = None,
    find_encoder: Callable[[Builder], tuple[str, MediaEncoder] | None] | None = None,
) -> Loaded:
    """`ask` finds a table's provider. Without `exact_digest`, such a table is never read.

    `given` is a plugin's checkpoint, in place of the folder's safetensors files. `find_poolers`
    and `find_encoder` are given if a plugin has that hook.
    """
    require_kernels(config, ops)
    model_config = family.config
    embedding, head = model_config.embedding_names
    checkpoint = headless = None
    if config.load_format != "dummy":
        files = given or TensorFiles(folder)
        checkpoint = Reader(files, model_config.weight_name)
        # Some tied checkpoints store the head too, and some that claim to be tied are not.
        tied = model_config.tie_word_embeddings and not checkpoint.differs(head, embedding)
        model_config = msgspec.structs.replace(model_config, tie_word_embeddings=tied)
        headless = without_missing_head(model_config, checkpoint.stored) if find_poolers else None
        model_config = headless or model_config
    twins = {head: embedding} if model_config.tie_word_embeddings else {}
    quantized = checkpoint is not None and checkpoint.is_quantized
    refuse_quantizing_twice(config, quantized)
    if config.dtype != "auto":
        dtype = getattr(torch, config.dtype)
    elif checkpoint and not quantized:
        dtype = checkpoint.dtype(embedding)
    else:
        dtype = dummy.declared_dtype(folder)

    ops.dtype = dtype
    positions = config.max_model_len or model_config.max_position_embeddings
    builder = ModelBuilder(ops, dtype, positions, config.max_num_batched_tokens, ranks)
    choose_precision(builder, config, model_config, quantized, log=not place.rank)
    if checkpoint:
        builder.stored = checkpoint.stored
        builder.packs = quantized and ops.packs and model_config.keeps_quantized
        builder.rounds = config.dtype != "auto"
        builder.provide = partial(provide, ask, checkpoint)
    if family.plugin and family.package:
        with blame_network(family.plugin):
            model: Network = BlamedNetwork(family.plugin, model_config.build(builder))
    else:
        model = model_config.build(builder)
    poolers = find_poolers(builder) if find_poolers else {}
    if not (poolers or model_config.causal):
        raise ConfigError("this model is an encoder, and no plugin gives a pooler for it")
    if headless and not poolers:
        raise ConfigError(f"the checkpoint lacks the tensor {head}")
    encoder, tower = None, set[str]()

    def naming(stored: str) -> str | None:
        return stored if stored in tower else model_config.weight_name(stored)

    if find_encoder and model_config.takes_media and checkpoint:
        skipped = {key: one for key, one in files.stored.items() if naming(key) is None}
        builder.stored = {**skipped, **checkpoint.stored}
        encoder = find_encoder(builder)
        tower = builder.weights.keys() & skipped
        checkpoint = Reader(files, naming)
    if "long_factor" in builder.choices and not place.rank:
        logger.info("LongRoPE takes its long factors for every request; see --max-model-len")
    size = sum(weight.nbytes for weight in builder.weights.values() if not weight.provided)
    if quantized and not (builder.packs or place.rank):
        what = f"ops {ops.name}" if not ops.packs else "this model's family"
        logger.warning(
            "Dequantizing the checkpoint, which %s cannot run as it is: the weights take %.2f GiB",
            what,
            size / sizing.GIB,
        )
    memory = sizing.Memory(ops.device, place.local_ranks, config.gpu_memory_utilization)
    memory.require("the model", size // place.world_size)

    shapes = {name: weight.shape for name, weight in builder.weights.items()}
    shapes = checkpoint.shapes(twins) if checkpoint else shapes
    weights = Weights(
        builder.weights,
        twins,
        naming,
        shapes,
        exact_digest,
        builder.choices,
        variants=builder.variants,
        embedding=embedding,
        tower=tower,
    )
    if checkpoint:
        weights.load(checkpoint.read(builder.weights, progress=place.rank == 0, unread=twins))
        weights.note_provided(checkpoint, exact_digest)
    else:
        weights.load(dummy.dummy_weights(builder.weights))
    for finish in builder.callbacks:
        finish()
    kinds = [group.kind for group in model.state_groups]
    if not model_config.causal:
        if kinds:
            raise ConfigError(f"plugin {family.plugin}: an encoder cannot have state groups")
    elif "attention" not in kinds or kinds.count("recurrent") > 1:
        raise ConfigError(
            f"plugin {family.plugin}: a network needs a state group of attention, "
            "and may have only one that is recurrent"
        )
    generates = model_config.causal and not headless
    return Loaded(model_config, dtype, model, weights, builder.tables, poolers, generates, encoder)
