"""The files that sentence-transformers saves, with its defaults. What is not listed is refused."""

from pathlib import Path
from typing import Any, Literal, TypeVar

from msgspec import Struct

from hookspecs import ConfigError, Count, RequestError
from hookspecs.model_files import Module, read_json
from hookspecs.validation import convert

T = TypeVar("T")

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Similarity = Literal["cosine", "dot", "dot_product", "euclidean", "manhattan"]
ACTIVATIONS = "Identity", "Tanh", "Sigmoid", "GELU", "ReLU", "SiLU"


def kind_of(module: Module) -> str:
    """The name of its class. The library has moved its classes between releases."""
    package, _, name = module.type.rpartition(".")
    return name if package.startswith("sentence_transformers") else module.type


def read(path: Path, kind: type[T], optional: bool = False) -> T:
    try:
        return convert({} if optional and not path.exists() else read_json(path), kind)
    except RequestError as error:
        raise ConfigError(f"{path}: {error}") from None


def activation_name(path: str) -> str:
    """Of a class such as `torch.nn.modules.activation.Tanh`."""
    name = path.rpartition(".")[2]
    if not (path.startswith("torch.") and name in ACTIVATIONS):
        raise ConfigError(f"the activation {path} is not supported; use {' or '.join(ACTIVATIONS)}")
    return name


class ModelFile(Struct):
    """config_sentence_transformers.json"""

    model_type: Literal["SentenceTransformer", "CrossEncoder"] | None = None
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    similarity_fn_name: Similarity | None = None
    truncate_dim: Count | None = None
    activation_fn: str | None = None


class Modality(Struct):
    method: Literal["forward"] = "forward"
    format: Literal["flat", "structured"] = "flat"


class TransformerFile(Struct):
    """sentence_bert_config.json"""

    max_seq_length: Count | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction", "sequence-classification"] | None = None
    modality_config: dict[str, Modality] = {}
    processing_kwargs: dict[str, Any] | None = None
    query_length: None = None
    document_length: None = None
    query_expansion: None = None

    def __post_init__(self) -> None:
        if self.processing_kwargs:
            raise ValueError("processing_kwargs is not supported")


class TokenizerFile(Struct):
    """tokenizer_config.json"""

    model_max_length: float = float("inf")
    truncation_side: Literal["left", "right"] = "right"
    tokenizer_class: str | None = None
    model_input_names: list[str] | None = None

    @property
    def gives_token_types(self) -> bool:
        if self.model_input_names is None:
            return self.tokenizer_class not in ("PreTrainedTokenizerFast", "TokenizersBackend")
        return "token_type_ids" in self.model_input_names


class ConfigFile(Struct):
    """config.json"""

    model_type: str = ""
    architectures: list[str] | None = None
    id2label: dict[str, Any] | None = None
    num_labels: int | None = None
    is_causal: bool | None = None
    sentence_transformers: dict[str, Any] = {}
    sbert_ce_default_activation_function: str | None = None


class PoolingFile(Struct):
    pooling_mode: Mode | list[Mode] | None = None
    pooling_mode_cls_token: bool = False
    pooling_mode_max_tokens: bool = False
    pooling_mode_mean_tokens: bool = False
    pooling_mode_mean_sqrt_len_tokens: bool = False
    pooling_mode_weightedmean_tokens: bool = False
    pooling_mode_lasttoken: bool = False
    include_prompt: bool = True

    @property
    def modes(self) -> list[Mode]:
        """Their results stand side by side, in this order."""
        if self.pooling_mode:
            return [self.pooling_mode] if isinstance(self.pooling_mode, str) else self.pooling_mode
        flags: dict[Mode, bool] = {
            "cls": self.pooling_mode_cls_token,
            "max": self.pooling_mode_max_tokens,
            "mean": self.pooling_mode_mean_tokens,
            "mean_sqrt_len_tokens": self.pooling_mode_mean_sqrt_len_tokens,
            "weightedmean": self.pooling_mode_weightedmean_tokens,
            "lasttoken": self.pooling_mode_lasttoken,
        }
        return [mode for mode, chosen in flags.items() if chosen] or ["mean"]


class NormalizeFile(Struct, kw_only=True):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class DenseFile(Struct):
    in_features: Count
    out_features: Count
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding", "scores"] | None = None


class LayerNormFile(Struct):
    dimension: Count
