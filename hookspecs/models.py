"""Model families: a config that builds a network from the host's layers.

A family reads config.json into a `ModelConfig`, whose `build` declares each layer to a `Builder`
under its name in the checkpoint. The host then loads the weights, and refuses a checkpoint that
has a tensor too many or too few. Quantization, tensor parallelism, weight updates and the prefix
cache need no further code.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Protocol, Self

from msgspec import Meta, Struct
from msgspec.structs import fields

from hookspecs.errors import ConfigError, RequestError
from hookspecs.ops import Block, Experts, Gate, Gating, Linear, Norm, Ops, PagedBatch
from hookspecs.options import Count
from hookspecs.validation import convert

if TYPE_CHECKING:
    import torch
    from torch import Tensor

__all__ = [
    "Builder",
    "FeedForward",
    "Fused",
    "Lookup",
    "ModelConfig",
    "Network",
    "Poolable",
    "Positive",
    "RopeParameters",
    "Share",
    "StateGroup",
    "Table",
    "layer_number",
]

Positive = Annotated[float, Meta(gt=0)]
Share = Annotated[float, Meta(gt=0, le=1)]
_Scaling = Literal["default", "linear", "llama3", "proportional", "yarn", "longrope"]
_OTHER_TOWERS = re.compile(
    r"(model\.)?(mtp|visual|vision_tower|vision_embedder|audio_tower|embed_vision|embed_audio"
    r"|multi_modal_projector)\."
)
_TEXT_TOWER = re.compile(r"^language_model\.|(?<=model\.)language_model\.")
_LAYER = re.compile(r"model\.layers\.(\d+)\.")


class ModelConfig(Struct, frozen=True, kw_only=True):
    """The fields of config.json that a family reads. A subclass adds its own, with their defaults.

    Its `repr` is part of the KV fingerprint, so it must hold all that decides the results. To
    refuse a combination of values, raise `ValueError` in `__post_init__`.
    """

    vocab_size: Count
    max_position_embeddings: Count = 2048
    tie_word_embeddings: bool = False

    quant_methods: ClassVar[tuple[str, ...]] = ()
    """The values of `quantization_config.quant_method` that it accepts without a format plugin."""
    keeps_quantized: ClassVar[bool] = True
    """If not, a quantized checkpoint is dequantized, so that matmuls never round their inputs."""
    causal: ClassVar[bool] = True
    """If not, it is an encoder, which serves only poolers.

    Its network has no state groups, and its `logits` is never called. `forward` gets one batch
    without a cache, whose chunks are whole prompts.
    """
    takes_media: ClassVar[bool] = False
    """Whether its network passes its embeddings through `PagedBatch.with_media`."""

    @classmethod
    def parse(cls, raw_config: Mapping[str, Any]) -> Self:
        """Read a config.json, or the `text_config` of a multimodal one, or raise `ConfigError`.

        With YaRN, `max_position_embeddings` becomes the stretched context, if that is longer.
        """
        if isinstance(text := raw_config.get("text_config"), Mapping):
            tied = raw_config.get("tie_word_embeddings")
            raw_config = {**text, "tie_word_embeddings": tied} if tied else text
        try:
            positions = convert(raw_config, cls).max_position_embeddings
            return convert(_with_stretched_context(raw_config, positions), cls)
        except RequestError as error:
            raise ConfigError(f"config.json: {error}") from None

    def build(self, builder: Builder) -> Network:
        """Called once on each rank. The weights have no values yet."""
        raise NotImplementedError

    @property
    def most_ranks(self) -> int:
        """`--tensor-parallel-size` may be any divisor of this. It must divide all that is split."""
        return 1

    @property
    def capturable(self) -> bool:
        """Whether a step can be a CUDA graph: what its Python does depends only on shapes."""
        return False

    @property
    def embedding_names(self) -> tuple[str, str]:
        """The names of the token embedding's weight, and of the head that may be tied to it."""
        return "model.embed_tokens.weight", "lm_head.weight"

    def weight_name(self, stored: str) -> str | None:
        """What the model calls a checkpoint's tensor, or None to skip that tensor.

        By default, vision, audio and `mtp.` towers are skipped, and `language_model.` is left out.
        """
        # Old checkpoints store inv_freq, though the config determines it.
        if _OTHER_TOWERS.match(stored) or stored.endswith("rotary_emb.inv_freq"):
            return None
        return _TEXT_TOWER.sub("", stored, 1)


def layer_number(name: str) -> int:
    """Of the layer that a tensor's name lies in, or -1. Draft heads are layers after the last."""
    return int(match[1]) if (match := _LAYER.match(name)) else -1


def _with_stretched_context(raw: Mapping[str, Any], positions: int) -> Mapping[str, Any]:
    """Gives YaRN and LongRoPE the values that they leave to the rest of the config."""
    lengths, original = [positions], "original_max_position_embeddings"

    def complete(section: object) -> object:
        if not isinstance(section, Mapping):
            return section
        if (section.get("rope_type") or section.get("type")) not in ("yarn", "longrope"):
            return {
                key: complete(inner) for key, inner in section.items()
            }  # Perhaps by layer type.
        length = raw.get(original) or section.get(original) or positions
        rope = convert({**section, original: length}, RopeParameters)
        factor = rope.factor if "factor" in section else positions / length
        if rope.scaling == "yarn":
            lengths.append(int(min(length * factor, 2**31 - 1)))
        return {**section, original: length, "factor": factor}

    ropes = {key: complete(raw[key]) for key in ("rope_parameters", "rope_scaling") if key in raw}
    return {**raw, **ropes, "max_position_embeddings": max(lengths)}


class RopeParameters(Struct, frozen=True):
    """A config.json's `rope_parameters`, or its older `rope_scaling`."""

    rope_type: _Scaling | None = None
    type: _Scaling | None = None  # The older name of rope_type.
    rope_theta: Positive | None = None
    partial_rotary_factor: Share | None = None
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Count = 8192
    attention_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: Annotated[float, Meta(ge=0)] | None = None
    mscale_all_dim: Annotated[float, Meta(ge=0)] | None = None
    truncate: bool = True
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()
    mrope_section: tuple[Annotated[int, Meta(ge=0)], ...] = ()

    @property
    def scaling(self) -> str:
        return self.rope_type or self.type or "default"

    def __repr__(self) -> str:
        """Stored KV has it in its fingerprint, so fields after the eighth show only when set."""
        values = ", ".join(
            f"{field.name}={getattr(self, field.name)!r}"
            for number, field in enumerate(fields(self))
            if number < 8 or getattr(self, field.name) != field.default
            if field.name != "mrope_section"  # Text's KV does not depend on it.
        )
        return f"{type(self).__name__}({values})"


@dataclass(frozen=True)
class StateGroup:
    """One kind of per-request state: paged blocks of KV, or one recurrent block for each request.

    A decoder needs at least one group of attention, and may have one recurrent group.
    """

    name: str
    kind: Literal["attention", "recurrent"]
    block: Block
    window: int | None = None
    """If every layer in a group of attention has a sliding window: the widest of them.

    The host then frees the blocks that have left it. Their entries in a table are any block's id.
    """
    shards: int | None = None
    """Into how many equal parts the ranks divide its heads, in order. By default each has its own.

    With fewer, neighbouring ranks hold the same part, and with 1, every rank holds all of it.
    """


class Network(Protocol):
    """An exception in either method stops the engine."""

    @property
    def state_groups(self) -> Sequence[StateGroup]: ...

    def forward(
        self, token_ids: Tensor, state: Sequence[PagedBatch], every_row: bool = True
    ) -> Tensor:
        """[tokens, width]: the hidden state of each token of a batch of packed sequences.

        `state` has an entry for each of `state_groups`. Keep nothing of a request anywhere else,
        and expect a block to hold anything until it is written. Without `every_row`, only each
        sequence's last row is read, so the others may be skipped.
        """

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocab_size], for some of the rows that `forward` gave."""


class Poolable(Network, Protocol):
    """A network that poolers can read."""

    def final_hidden(self, hidden: Tensor) -> Tensor:
        """Some of the rows that `forward` gave, after the final norm."""


class FeedForward(Protocol):
    def __call__(self, x: Tensor, norm: Norm | None = None) -> Tensor: ...

    def add_to(self, hidden: Tensor, norm: Norm) -> None:
        """`hidden += self(hidden, norm)`, in fewer kernels."""


class Lookup(NamedTuple):
    """Which rows of a table a token reads, if that is not the row of its own id."""

    rows_per_token: int
    context: int
    """How many of the tokens before it decide that too."""
    row_ids: Callable[[Tensor], Tensor]
    """From int64 [tokens, 1 + context] to int64 [tokens, rows_per_token], both on the CPU.

    A row of its input is a token and then those before it, the nearest first, or -1 for none.
    """


class Table(Protocol):
    """A per-layer embedding table, which a plugin may keep outside the worker."""

    def rows(self, token_ids: Tensor) -> Tensor:
        """float32 [tokens * rows_per_token, width]. Call it once in `forward`, with its tokens."""


class Fused(NamedTuple):
    """Where a weight lies in the checkpoints that store it within a larger tensor."""

    name: str
    shape: tuple[int, ...]
    at: tuple[int | slice, ...]
    transposed: bool = False
    """Whether `at` applies once the tensor's last two axes have been swapped."""


class Builder(Protocol):
    """Makes layers, and records which of the checkpoint's tensors fill them.

    A layer's `name` is its module's, to which `.weight` and `.bias` are added. Sizes are those of
    the whole model, whatever the number of ranks. MLPs, experts and the vocabulary are split across
    the ranks, and give whole results.
    """

    @property
    def ops(self) -> Ops: ...

    @property
    def dtype(self) -> torch.dtype:
        """The weights' type, for `ops.kv_block`."""

    @property
    def world_size(self) -> int:
        """The number of tensor-parallel ranks."""

    def linear(
        self,
        inputs: int,
        parts: Mapping[str, int | Sequence[int]],
        *,
        bias: bool = False,
        split: Literal["inputs", "outputs"] | None = None,
        head_dim: int = 1,
        exact: bool = False,
    ) -> Linear:
        """`parts` gives the name and the number of outputs of each matrix that is fused into it.

        If its outputs are `split`, each rank computes its share of every part. If its inputs are,
        each rank passes its share, and gets the whole sum. An `exact` matrix is never quantized:
        use it for a router, whose choices a small error would flip.

        A part may list the sizes of its sections, and then a rank gets its share of each. Outputs
        are dealt out in heads of `head_dim`. Where there are fewer heads than ranks, each rank gets
        one, and neighbouring ranks get the same.
        """

    def embedding_and_head(self, config: ModelConfig, width: int) -> tuple[Linear, Linear]:
        """Under the config's `embedding_names`. They are one layer if it ties them."""

    def norm(self, name: str, width: int, eps: float, *, plus: int = 0, streams: int = 1) -> Norm:
        """`plus` is added to the stored weight, for the families that store it less one."""

    def mlp(
        self, name: str, width: int, inner: int, gate: Gate = "silu", *, bias: bool = False
    ) -> FeedForward:
        """A gated MLP, of `gate_proj`, `up_proj` and `down_proj`."""

    def experts(
        self,
        name: str,
        count: int,
        width: int,
        inner: int,
        gate: Gate | Gating = "silu",
        *,
        interleaved: bool = False,
    ) -> Experts:
        """The checkpoint may hold them one by one, or fused as `gate_up_proj` and `down_proj`.

        If `interleaved`, those are [count, inputs, outputs], and gate's and up's outputs alternate.
        A `Gating` gets this rank's share of gate and of up.
        """

    def mixture(
        self,
        name: str,
        width: int,
        inner: int,
        *,
        count: int,
        top_k: int,
        renormalize: bool,
        shared_inner: int = 0,
    ) -> FeedForward:
        """A softmax router `gate` and its `experts`; with `shared_inner`, a `shared_expert` too."""

    def rope(self, parameters: RopeParameters, theta: float, width: int) -> Tensor:
        """The table for an `AttentionLayer`. `theta` applies unless the parameters have one."""

    def table(self, name: str, rows: int, width: int, lookup: Lookup | None = None) -> Table:
        """The checkpoint may hold it whole or in shards, and in FP8 with scales."""

    def tensor(
        self,
        name: str,
        *shape: int,
        dtype: torch.dtype | None = None,
        split: Sequence[int] | None = None,
    ) -> Tensor:
        """A small weight that is used as it is, in float32 by default. `name` is its whole name.

        `split` lists the sizes of the sections of its first axis. A rank gets its share of each.
        """

    def weight(
        self,
        name: str,
        shape: tuple[int, ...],
        load: Callable[[Tensor], object],
        *,
        dtype: torch.dtype | None = None,
        fused: Fused | None = None,
        fixed: Tensor | None = None,
        split: Sequence[int] | None = None,
        read: Callable[[], Tensor] | None = None,
    ) -> None:
        """A weight that the family stores itself. `load` gets its values, and again at an update.

        If the config determines the values, give them as `fixed`, and others are refused. With
        `split`, as in `tensor`, `load` gets only this rank's share. `read` gives back what it got,
        and without it, a plugin cannot read the weight.
        """

    def unpack(
        self,
        name: str,
        shape: tuple[int, ...],
        into: Sequence[str],
        split: Callable[[Tensor], Sequence[Tensor]],
    ) -> None:
        """Fill the declared weights `into` from one stored tensor, which has another layout."""

    def has_tensor(self, name: str) -> bool:
        """Whether the checkpoint has it, for the few layers whose form the config does not tell."""

    def when_loaded(self, callback: Callable[[], object]) -> None:
        """Call it once the weights are in, before `state_groups` is read."""
