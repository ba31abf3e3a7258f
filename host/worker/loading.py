"""Builds a model, and fills it from its checkpoint."""

import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch

from hookspecs import Config
from host.models.model import Builder, Model, ModelConfig
from host.models.parallel import Ranks
from host.ops.interface import Ops
from host.worker import sizing
from host.worker.checkpoint import Checkpoint
from host.worker.offload import Ask, provide
from host.worker.orders import Place
from host.worker.weights import Weights


class Loaded(NamedTuple):
    config: ModelConfig
    """With `tie_word_embeddings` as the checkpoint has it."""
    dtype: torch.dtype
    model: Model
    weights: Weights


def load_model(
    folder: Path,
    model_config: ModelConfig,
    config: Config,
    ops: Ops,
    ranks: Ranks,
    place: Place,
    ask: Ask = lambda _: None,
    exact_digest: bool = True,
) -> Loaded:
    """`ask` finds a table's provider. Without `exact_digest`, such a table is never read."""
    checkpoint = Checkpoint(folder, model_config.weight_name)
    embedding, head = model_config.embedding_names
    # Some tied checkpoints store the head too, and some that claim to be tied are not.
    tied = model_config.tie_word_embeddings and not checkpoint.differs(head, embedding)
    model_config = msgspec.structs.replace(model_config, tie_word_embeddings=tied)
    twins = {head: embedding} if tied else {}
    dtype = checkpoint.dtype(embedding) if config.dtype == "auto" else getattr(torch, config.dtype)

    positions = config.max_model_len or model_config.max_position_embeddings
    builder = Builder(ops, dtype, positions, ranks, stored=checkpoint.stored)
    builder.quantized = config.quantization == "int8"
    builder.provide = partial(provide, ask, checkpoint, config.max_num_batched_tokens)
    model = model_config.build(builder)
    size = sum(
        math.prod(w.shape) * w.dtype.itemsize for w in builder.weights.values() if not w.provided
    )
    sizing.require_memory("the model", size * place.local_ranks // place.world_size)

    weights = Weights(builder.weights, twins, model_config.weight_name, checkpoint.shapes(twins))
    weights.load(checkpoint.read(builder.weights, progress=place.rank == 0, unread=twins))
    weights.note_provided(checkpoint, exact_digest)
    for finish in builder.when_loaded:
        finish()
    return Loaded(model_config, dtype, model, weights)
