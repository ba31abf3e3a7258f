"""The configs of BERT and of the encoders that vary it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta
from msgspec.structs import replace

from hookspecs import ConfigError, Count
from hookspecs.models import Builder, ModelConfig, Network, Positive

BASE_MODEL = re.compile(r"^(bert|roberta|mpnet)\.")
DERIVED = "embeddings.position_ids", "embeddings.token_type_ids"
OTHER_HEADS = "cls.", "lm_head.", "qa_outputs."
CLASSIFIER = "pooler.", "classifier."
OLD_NAMES = {"gamma": "weight", "beta": "bias"}


def classifies(architectures: list[str] | None) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in architectures or ())


class BertConfig(ModelConfig, frozen=True, kw_only=True):
    """`max_position_embeddings` counts only the positions that a token can have."""

    vocab_size: Count = 30522
    max_position_embeddings: Count = 512
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    type_vocab_size: Count = 2
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu"] = "gelu"
    layer_norm_eps: Positive = 1e-12
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False
    architectures: list[str] | None = None

    causal: ClassVar[bool] = False
    attention_names: ClassVar[tuple[str, ...]] = (
        "self.query",
        "self.key",
        "self.value",
        "output.dense",
        "output.LayerNorm",
    )
    head_names: ClassVar[tuple[str, str]] = "pooler.dense", "classifier"
    """A classifier's two layers."""
    has_token_types: ClassVar[bool] = True
    has_relative_bias: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size is not a multiple of num_attention_heads")
        if self.is_decoder:
            raise ValueError("is_decoder is set, and this family runs only as an encoder")

    @classmethod
    def parse(cls, raw_config: Mapping[str, Any]) -> Self:
        config = super().parse(raw_config)
        positions = config.max_position_embeddings - config.first_position
        if positions < 1:
            raise ConfigError("config.json: pad_token_id leaves none of max_position_embeddings")
        return replace(config, max_position_embeddings=positions, tie_word_embeddings=False)

    @property
    def first_position(self) -> int:
        """If it is above 0, the padding token has the position before it, and is not counted."""
        return 0

    @property
    def embedding_names(self) -> tuple[str, str]:
        return "embeddings.word_embeddings.weight", ""

    def weight_name(self, stored: str) -> str | None:
        module, _, kind = BASE_MODEL.sub("", stored).rpartition(".")
        name = f"{module}.{OLD_NAMES.get(kind, kind)}"
        unused = OTHER_HEADS if classifies(self.architectures) else OTHER_HEADS + CLASSIFIER
        return None if name in DERIVED or name.startswith(unused) else name

    def build(self, builder: Builder) -> Network:
        from hookhost_pooling.encoder import Encoder  # It imports torch.

        return Encoder(self, builder)


class RobertaConfig(BertConfig, frozen=True, kw_only=True):
    vocab_size: Count = 50265
    pad_token_id: Annotated[int, Meta(ge=0)] = 1

    head_names: ClassVar[tuple[str, str]] = "classifier.dense", "classifier.out_proj"

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1

    def weight_name(self, stored: str) -> str | None:
        name = super().weight_name(stored)
        return None if name and name.startswith("pooler.") else name


class MPNetConfig(RobertaConfig, frozen=True, kw_only=True):
    vocab_size: Count = 30527
    relative_attention_num_buckets: Literal[32] = 32

    attention_names: ClassVar[tuple[str, ...]] = "attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm"
    has_token_types: ClassVar[bool] = False
    has_relative_bias: ClassVar[bool] = True

    @property
    def first_position(self) -> int:
        return 2  # Whatever the config's pad_token_id is.


FAMILIES: dict[str, type[BertConfig]] = {
    "bert": BertConfig,
    "mpnet": MPNetConfig,
    "roberta": RobertaConfig,
    "xlm-roberta": RobertaConfig,
}
