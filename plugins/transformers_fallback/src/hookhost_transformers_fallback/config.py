"""Which architectures the fallback takes, and what it calls their tensors."""

import json
import logging
import re
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hookhost_transformers_fallback.attention import IMPLEMENTATION, Dispatch
from hookhost_transformers_fallback.decoder import Decoder
from hookhost_transformers_fallback.network import Unsupported, make_network, refusing
from hookspecs.models import Builder, ModelConfig, Network, layer_number
from hookspecs.validation import suggest

logger = logging.getLogger(__name__)

DRAFT_HEADS = ("num_nextn_predict_layers", "num_mtp_layers")
ATTENTION_TYPES = {"full_attention", "sliding_attention"}
# These change a model only at positions that the trial at start-up does not reach.
LONG_RANGE_OPTIONS = ("attention_chunk_size", "attn_temperature_tuning", "index_topk")
OLD_MASK = re.compile(r"\.(attn|attention)\.(bias|masked_bias|causal_mask)$")
MIXTRAL_EXPERT = re.compile(r"(?<=\.experts\.)(\d+)\.w([123])\.")
MIXTRAL_PARTS = {"1": "gate", "2": "down", "3": "up"}


class FallbackConfig(ModelConfig, frozen=True, kw_only=True):
    text: str
    """The whole of config.json."""

    keeps_quantized: ClassVar[bool] = False  # Rounded inputs would fail the start-up check.

    @property
    def capturable(self) -> bool:
        """The host finds out by itself if this model's code waits for the GPU."""
        return True

    @property
    def embedding_names(self) -> tuple[str, str]:
        return _outline(self.text).embedding_names

    def weight_name(self, stored: str) -> str | None:
        return _outline(self.text).weight_name(stored, super().weight_name(stored))

    def build(self, builder: Builder) -> Network:
        return Decoder(json.loads(self.text), self.tie_word_embeddings, builder)


class Outline:
    """A model without its values."""

    def __init__(self, raw: Mapping[str, Any]) -> None:
        with torch.device("meta"):
            network = make_network(raw)
        paths = {module: name for name, module in network.named_modules()}
        embedding, head = network.get_input_embeddings(), network.get_output_embeddings()
        self.network = network
        self.embedding_names = f"{paths[embedding]}.weight", f"{paths[head]}.weight"
        self._names = set(network.state_dict())
        self._derived = {name for name, _ in network.named_buffers()} - self._names
        self._children = tuple(f"{name}." for name, _ in network.named_children())
        rules = get_model_conversion_mapping(network)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]

    def weight_name(self, stored: str, name: str | None) -> str | None:
        """`name` is what a native family would call the tensor."""
        if stored in self._names:
            return stored
        if name is None or self._is_draft_head(name):
            return None
        for renaming in self._renamings:
            name, _ = renaming.rename_source_key(name)
        name = MIXTRAL_EXPERT.sub(lambda m: f"{m[1]}.{MIXTRAL_PARTS[m[2]]}_proj.", name)
        if not name.startswith(self._children):  # It was saved without its head.
            name = f"{self.network.base_model_prefix}.{name}"
        derived = name in self._derived or (OLD_MASK.search(name) and name not in self._names)
        return None if derived else name

    def require_plain_attention(self) -> None:
        """A pass without values reaches the first layer's attention, if not the later ones'."""
        Dispatch(self.network).attend = lambda call, qkv: qkv[:, : call.heads * call.head_dim]
        ids = torch.zeros(1, 1, dtype=torch.int64, device="meta")
        try:
            self.network.set_attn_implementation(IMPLEMENTATION)
            self.network(input_ids=ids, attention_mask=ids == 0, position_ids=ids, use_cache=False)
        except Unsupported:
            raise
        except Exception as error:  # Experts, for one, need values. The trial has them.
            logger.debug("The pass without values ended early: %s", error)

    def _is_draft_head(self, name: str) -> bool:
        config = self.network.config
        has_any = any(getattr(config, field, None) for field in DRAFT_HEADS)
        return has_any and layer_number(name) >= config.num_hidden_layers


@cache
def _outline(text: str) -> Outline:
    return Outline(json.loads(text))


def fallback_config(raw: Mapping[str, Any]) -> ModelConfig:
    """Refuses what can be told from the config. `Decoder` tries the rest."""
    name, text = str(raw["model_type"]), json.dumps(raw, sort_keys=True)
    with refusing(name):
        configs = transformers.CONFIG_MAPPING  # With the models that plugins have registered.
        if name not in configs or configs[name] not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            version = transformers.__version__
            hint = suggest(name.lower(), MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
            if "auto_map" in raw:
                hint = "; the host runs no code from a model's folder, so a plugin must add it"
            raise Unsupported(f"transformers {version} has no such causal model{hint}")
        network = _outline(text).network
        config = network.config
        if others := set(getattr(config, "layer_types", None) or []) - ATTENTION_TYPES:
            raise Unsupported(f"it has {' and '.join(sorted(others))} layers")
        if any(isinstance(module, torch.nn.Conv1d) for module in network.modules()):
            raise Unsupported("it has convolutions along the sequence")
        if config.is_encoder_decoder or config.get_text_config() is not config:
            raise Unsupported("it is not a decoder of text alone")
        if not network._supports_attention_backend:
            raise Unsupported("its attention cannot be replaced")
        for option in LONG_RANGE_OPTIONS:
            if getattr(config, option, None):
                raise Unsupported(f"it uses {option}")
        _outline(text).require_plain_attention()
        return FallbackConfig(
            vocab_size=config.vocab_size,
            max_position_embeddings=_positions(config),
            tie_word_embeddings=bool(getattr(config, "tie_word_embeddings", False)),
            text=text,
        )


def _positions(config: Any) -> int:
    """LongRoPE turns all of a batch differently once one request passes its original context."""
    rope, positions = getattr(config, "rope_parameters", None) or {}, config.max_position_embeddings
    for each in rope, *rope.values():
        match each:
            case {"rope_type": "longrope", "original_max_position_embeddings": original}:
                return int(min(positions, original))
            case {"rope_type": "yarn", "original_max_position_embeddings": original}:
                positions = max(positions, original * (each.get("factor") or 1))
    return int(positions)
