"""What a model family gives the worker, and the builder that it makes its weights with."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar, Literal, NamedTuple, Protocol

import torch
from msgspec import Struct
from torch import Tensor

from hookspecs import Count
from host.models.parallel import Ranks, SplitInputs, SplitVocabulary
from host.ops.interface import Block, Gate, Linear, Norm, Ops, PagedBatch

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INT8_BYTES = 34 / 32
"""Of a weight, with its share of a scale."""
OTHER_TOWERS = re.compile(
    r"(model\.)?(mtp|visual|vision_tower|audio_tower|embed_vision|embed_audio)\."
)


class Stored(NamedTuple):
    """A tensor of the checkpoint. Its type is None if no weight can have it."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None


class Part(NamedTuple):
    """Where a weight lies within a larger tensor."""

    name: str
    shape: tuple[int, ...]
    at: tuple[int | slice, ...]


@dataclass(frozen=True)
class Weight:
    """A place for one of the checkpoint's tensors."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    """What its values are rounded to."""
    load: Callable[[Tensor], object]
    own: tuple[slice, ...] = ()
    """The slice that this rank holds, which is what `load` takes."""
    fused: Part | None = None
    """Where it is in the checkpoints that store it together with others."""
    fixed: Tensor | None = None
    """The only values that it may have, where the config determines them."""
    provided: bool = False
    """Whether a plugin holds it, so that it is never loaded."""
    quantized: bool = False

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * (INT8_BYTES if self.quantized else self.dtype.itemsize))

    @property
    def stored_types(self) -> tuple[torch.dtype, ...]:
        return FLOATS if self.dtype in FLOATS else (self.dtype,)


@dataclass(frozen=True)
class StateGroup:
    """One kind of per-request state: blocks of attention's KV, or one recurrent block each."""

    name: str
    kind: Literal["attention", "recurrent"]
    block: Block


class RowsWanted(NamedTuple):
    name: str
    weights: Sequence[str]
    """Their rows, end to end, are the table."""
    rows: int
    width: int
    rows_per_token: int


class Rows(Protocol):
    """A table's rows, as they are stored."""

    def prefetch(self, ids: Tensor) -> None: ...

    def take(self) -> Tensor:
        """Those of the last `prefetch`. They are valid until the next."""


@dataclass
class Builder:
    """Makes layers on a back end, and records which tensor fills each of them."""

    ops: Ops
    dtype: torch.dtype
    max_positions: int
    ranks: Ranks
    weights: dict[str, Weight] = field(default_factory=dict)
    stored: Mapping[str, Stored] = field(default_factory=dict)
    """The checkpoint's tensors, for the few layers whose form the config does not tell."""
    provide: Callable[["Builder", RowsWanted], Rows | None] = lambda *_: None
    """Asks whether a plugin holds a table."""
    when_loaded: list[Callable[[], None]] = field(default_factory=list)
    """Called once the weights are in, before the model is used."""
    quantized: bool = False

    @property
    def matrix_dtype(self) -> torch.dtype:
        return torch.int8 if self.quantized else self.dtype

    def linear(
        self,
        inputs: int,
        parts: Mapping[str, int],
        *,
        bias: bool = False,
        gate: Gate | None = None,
        split: Literal["inputs", "outputs"] | None = None,
        exact: bool = False,
    ) -> Linear:
        """Sizes are whole. Each rank then reads or gives only its share of the `split` side.

        An `exact` matrix is never quantized: it makes choices, which a small error would flip.
        """
        ranks = self.ranks
        split = split if ranks.size > 1 else None
        width = inputs // ranks.size if split == "inputs" else inputs
        sizes = [n // ranks.size if split == "outputs" else n for n in parts.values()]
        dtype = self.dtype if exact else self.matrix_dtype
        layer = self.ops.linear(width, sizes, dtype, gate=gate)
        if split == "inputs":
            layer = SplitInputs(layer, ranks)
        for part, (name, outputs) in enumerate(parts.items()):
            rows = (ranks.share(outputs),) if split == "outputs" else ()
            own = (slice(None), ranks.share(inputs)) if split == "inputs" else rows
            load = partial(layer.load, part)
            self.weights[f"{name}.weight"] = Weight(
                (outputs, inputs), self.dtype, load, own, quantized=dtype == torch.int8
            )
            if bias:
                load = partial(layer.load_bias, part)
                self.weights[f"{name}.bias"] = Weight((outputs,), torch.float32, load, rows)
        return layer

    def vocabulary(self, name: str, tokens: int, width: int) -> Linear:
        """An embedding table or a head. It is split across the ranks, but gives whole results."""
        if self.ranks.size == 1:
            return self.linear(width, {name: tokens})
        length = math.ceil(tokens / self.ranks.size)
        own = self.ops.linear(width, [length], self.matrix_dtype)
        layer = SplitVocabulary(own, self.ranks, tokens, length)
        load, rows = partial(layer.load, 0), (self.ranks.share(tokens),)
        self.weights[f"{name}.weight"] = Weight(
            (tokens, width), self.dtype, load, rows, quantized=self.quantized
        )
        return layer

    def embedding_and_head(self, config: "ModelConfig", width: int) -> tuple[Linear, Linear]:
        embedding = self.vocabulary("model.embed_tokens", config.vocab_size, width)
        if config.tie_word_embeddings:
            return embedding, embedding
        return embedding, self.vocabulary("lm_head", config.vocab_size, width)

    def tensor(
        self, name: str, *shape: int, dtype: torch.dtype = torch.float32, plus: int = 0
    ) -> Tensor:
        """A small weight, which is used as it is, or with `plus` added."""
        tensor = torch.empty(shape, dtype=dtype, device=self.ops.device)
        self.weights[name] = Weight(shape, dtype, lambda values: tensor.copy_(values + plus))
        return tensor

    def norm(self, name: str, width: int, eps: float, *, plus: int = 0, streams: int = 1) -> Norm:
        return Norm(self.tensor(f"{name}.weight", streams * width, plus=plus), eps, streams)


class Model(Protocol):
    @property
    def state_groups(self) -> Sequence[StateGroup]: ...

    def forward(
        self, token_ids: Tensor, state: Sequence[PagedBatch], every_row: bool = True
    ) -> Tensor:
        """Each token's hidden state. `state` has an entry for each of `state_groups`.

        Nothing of a request is kept elsewhere, and a block may hold anything until it is written.
        Without `every_row`, only each chunk's last row need be right.
        """

    def logits(self, hidden: Tensor) -> Tensor: ...


def text_name(stored: str) -> str | None:
    """A tensor's name in a checkpoint of the text model alone, if it would be in one."""
    # Old checkpoints store inv_freq, though the config determines it.
    if OTHER_TOWERS.match(stored) or stored.endswith("rotary_emb.inv_freq"):
        return None
    return stored.replace("model.language_model.", "model.", 1)


class ModelConfig(Struct, frozen=True, kw_only=True):
    """The fields of config.json that a family reads, with the defaults of its format."""

    vocab_size: Count
    max_position_embeddings: Count = 2048
    tie_word_embeddings: bool = False

    fp8_table: ClassVar[bool] = False
    """Whether a config may say FP8. Only a table's tensors can then be of that type."""

    @property
    def most_ranks(self) -> int:
        """The model can be split across any divisor of this."""
        return 1

    @property
    def capturable(self) -> bool:
        """Whether a decode step can run without the host reading any of its tensors."""
        return False

    @property
    def embedding_names(self) -> tuple[str, str]:
        """Of the weights of the token table, and of the head that may be tied to it."""
        return "model.embed_tokens.weight", "lm_head.weight"

    def weight_name(self, stored: str) -> str | None:
        """What the model calls a checkpoint's tensor. None is for one that it has no use for."""
        return text_name(stored)

    def build(self, builder: Builder) -> Model:
        raise NotImplementedError
