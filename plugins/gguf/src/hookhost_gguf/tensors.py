"""Lists a file's tensors as Hugging Face has them, with what llama.cpp's converter changed."""

import re
from collections.abc import Iterator
from typing import Any, NoReturn

from msgspec.structs import replace

from hookhost_gguf import tensor_names
from hookhost_gguf.header import Header
from hookhost_gguf.index import Entry, Span, Transpose
from hookhost_gguf.rope import ROPE_FREQS
from hookhost_gguf.tensor_names import translate
from hookspecs import ConfigError

_BLOCK = re.compile(r"blk\.(\d+)\.(.+)")
_NGRAM_CONSTANTS = {
    "layer_multipliers": "layer_multipliers",
    "head_offsets": "ngram_heads_offsets",
    "head_vocab_sizes": "ngram_heads_vocab_sizes",
}
TABLE = "per_layer_token_embd"
SHARD_WEIGHTS = 2**26
Named = Iterator[tuple[str, Entry]]


def build_index(header: Header, config: dict[str, Any]) -> dict[str, Entry]:
    return dict(_Lister(header, config).entries())


def _shards(table: str, span: Span) -> Named:
    """A table can be most of a model, and a tensor takes extra memory while it is being read."""
    rows, width = span.shape
    step = max(SHARD_WEIGHTS // width, 1)
    for number, start in enumerate(range(0, rows, step)):
        shard = span.rows(start, min(step, rows - start))
        yield f"{table}.shard_{number}.weight", Entry(shard.shape, (shard,))


class _Lister:
    def __init__(self, header: Header, config: dict[str, Any]) -> None:
        self.header, self.config = header, config
        self.architecture = header.metadata["general.architecture"]
        self.hybrid = "linear_num_key_heads" in config
        usual = tensor_names.GEMMA4 if self.architecture == "gemma4" else tensor_names.DECODER
        self.names = tensor_names.HYBRID if self.hybrid else usual

    def entries(self) -> Named:
        outer = dict(tensor_names.OUTER)
        for layer in self.config.get("ple_layer_ids", []):
            lookup = f"model.layers.{layer - 1}.ple.ple_embedding"
            outer[TABLE] = f"{lookup}.ngram_embedding"
            for key, name in _NGRAM_CONSTANTS.items():
                values = tuple(self.header.metadata[f"{self.architecture}.ple.{key}"])
                yield f"{lookup}.{name}", Entry((len(values),), integers=values)
        for name, span in self.header.tensors.items():
            if block := _BLOCK.fullmatch(name):
                if (layer := int(block[1])) < self.config["num_hidden_layers"]:
                    for key, entry in self._in_layer(layer, block[2], span):
                        yield f"model.layers.{layer}.{key}", entry
            elif name == f"{TABLE}.weight" and span.weights > SHARD_WEIGHTS:
                yield from _shards(outer[TABLE], span)
            elif name != ROPE_FREQS:
                yield translate(name, outer) or self._unknown(name), self._entry(name, span)

    def _in_layer(self, layer: int, name: str, span: Span) -> Named:
        module, _, kind = name.rpartition(".")
        if module.endswith("_exps") and kind == "weight" and len(span.shape) == 3:
            for expert, matrix in enumerate(span.unstack()):
                for key, entry in self._in_layer(layer, name, matrix):
                    yield key.format(expert), entry
        elif shares := self._fused(layer, module):
            each, left = divmod(span.shape[0], sum(shares.values()))
            if left:
                raise self._misshapen(f"blk.{layer}.{name}", span)
            start = 0
            for part, share in shares.items():
                key = translate(f"{part}.{kind}", self.names) or self._unknown(
                    f"blk.{layer}.{name}"
                )
                yield key, self._entry(f"{part}.{kind}", span.rows(start, share * each))
                start += share * each
        elif module not in ("indexer.k_proj", "attn_rot_embd"):
            entry = self._entry(name, span)
            keys = self.header.tensors.get(f"blk.{layer}.indexer.k_proj.{kind}")
            if module == "indexer.q_proj" and keys:
                entry = Entry((span.shape[0] + keys.shape[0], *span.shape[1:]), (span, keys))
            yield translate(name, self.names) or self._unknown(f"blk.{layer}.{name}"), entry

    def _fused(self, layer: int, module: str) -> dict[str, int]:
        """The matrices whose rows this one holds, and the share of each."""
        config = self.config
        recurrent = self.hybrid and config["layer_types"][layer] == "linear_attention"
        match module:
            case "ffn_gate_up_exps":
                return {"ffn_gate_exps": 1, "ffn_up_exps": 1}
            case "attn_qkv" if not recurrent:
                own = config | config.get("per_layer_config", {}).get(str(layer), {})
                queries = config["num_attention_heads"] * (2 if self.hybrid else 1)  # And gates.
                kv_heads = own["num_key_value_heads"]
                return {"attn_q": queries, "attn_k": kv_heads, "attn_v": kv_heads}
            case "attn_qkv_gate" if recurrent:
                values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
                return {"attn_qkv": self._query_key_rows() + values, "attn_gate": values}
            case "ssm_beta_alpha":
                return {"ssm_beta": 1, "ssm_alpha": 1}
            case "hc_attn_down_inject" | "hc_ffn_down_inject" if "hc_count" in config:
                stem = module.removesuffix("_down_inject")
                return {f"{stem}_down": config["hc_lowrank"], f"{stem}_inject": config["hc_count"]}
        return {}

    def _entry(self, name: str, span: Span) -> Entry:
        module, entry = (
            name.removesuffix(".weight").removesuffix(".bias"),
            Entry(span.shape, (span,)),
        )
        if self.architecture == "llama" and module in ("attn_q", "attn_k"):
            # llama.cpp rotates neighbours, and Hugging Face the two halves of a head.
            entry = replace(entry, rows=Transpose(self.config["head_dim"] // 2, 2))
        elif self.hybrid:
            entry = self._hybrid_entry(module, entry)
        for order, size in (entry.rows, span.shape[0]), (entry.columns, span.shape[-1]):
            unit = order.a * order.b * order.run if order else 0
            if order and not (unit and size > order.start and (size - order.start) % unit == 0):
                raise self._misshapen(name, span)
        return entry

    def _hybrid_entry(self, module: str, entry: Entry) -> Entry:
        if "norm" in module and module != "ssm_norm":
            return replace(entry, stored_as="plus_one")
        if module == "ffn_gate_inp_shexp":
            return replace(entry, shape=(1, entry.shape[-1]))
        if module.endswith("conv1d"):
            entry = replace(entry, shape=(entry.shape[0], 1, entry.shape[-1]))
        if module == "ssm_a":
            entry = replace(entry, stored_as="negated_exp")

        # Hugging Face keeps a key head's value heads together, and llama.cpp deals them out.
        key_heads, dim = self.config["linear_num_key_heads"], self.config["linear_value_head_dim"]
        if (each := self.config["linear_num_value_heads"] // key_heads) == 1:
            return entry
        match module:
            case "attn_qkv" | "ssm_conv1d":
                return replace(entry, rows=Transpose(each, key_heads, dim, self._query_key_rows()))
            case "attn_gate":
                return replace(entry, rows=Transpose(each, key_heads, dim))
            case "ssm_alpha" | "ssm_beta" | "ssm_a" | "ssm_dt":
                return replace(entry, rows=Transpose(each, key_heads))
            case "ssm_out":
                return replace(entry, columns=Transpose(each, key_heads, dim))
        return entry

    def _query_key_rows(self) -> int:
        return int(2 * self.config["linear_num_key_heads"] * self.config["linear_key_head_dim"])

    def _unknown(self, name: str) -> NoReturn:
        problem = f"the tensor {name} has no place in a {self.architecture} model"
        raise ConfigError(f"{self.header.file}: {problem}")

    def _misshapen(self, name: str, span: Span) -> ConfigError:
        problem = f"the tensor {name} has shape {span.shape}, which the metadata does not allow"
        return ConfigError(f"{self.header.file}: {problem}")
