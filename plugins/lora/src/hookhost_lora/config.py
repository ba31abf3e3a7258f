"""PEFT's adapter_config.json. Each field is honoured, has no effect on results, or is refused."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, Self, TypeVar

from msgspec import Struct

from hookhost_lora.files import CONFIG
from hookspecs import Count, RequestError
from hookspecs.model_files import read_json
from hookspecs.validation import convert

T = TypeVar("T")

WITHOUT_EFFECT = {
    # Notes.
    *("auto_mapping", "peft_version", "revision"),
    # For training, or for the first values, where `init_lora_weights` decides.
    *("inference_mode", "lora_dropout", "merge_weights", "runtime_config"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    # They matter only beside a field or a tensor that is refused.
    *("ensure_weight_tying", "megatron_core", "qalora_group_size"),
    # It says how the model stores a weight. The factors have the same shapes either way.
    "fan_in_fan_out",
}
PLAIN_STARTS = {"true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"}
"""The values of `init_lora_weights` that leave the model's own weights as they are."""
MERGE = "merge the adapter with PEFT's merge_and_unload, and serve the result"


class AdapterConfig(Struct, frozen=True, kw_only=True):
    """With PEFT's defaults. A `module` is a layer's whole name in transformers."""

    peft_type: Literal["LORA"] = "LORA"
    task_type: Literal["CAUSAL_LM"] | None = None
    base_model_name_or_path: str | None = None
    r: Count = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Count] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    init_lora_weights: bool | str = True
    bias: Literal["none"] = "none"

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Any other field must be off, since one that PEFT adds later may change results too."""
        raw = {key: one for key, one in read_json(folder / CONFIG).items() if one is not None}
        try:
            config = convert(raw, cls)
        except RequestError as error:
            raise RequestError(f"{CONFIG}: {error}") from None
        known = {*cls.__struct_fields__, *WITHOUT_EFFECT}
        if others := [key for key, value in raw.items() if value and key not in known]:
            raise RequestError(
                f"{CONFIG} sets {', '.join(others)}, which is not supported; {MERGE}"
            )
        return config

    def __post_init__(self) -> None:
        if str(self.init_lora_weights).lower() not in PLAIN_STARTS:
            raise ValueError(
                f"init_lora_weights {self.init_lora_weights!r} is not supported, because it "
                "changes the model's own weights; save the adapter with PEFT's "
                "path_initial_model_for_weight_conversion, or merge it"
            )
        patterns: dict[str, Iterable[str]] = {
            "rank_pattern": self.rank_pattern,
            "alpha_pattern": self.alpha_pattern,
            "layers_pattern": _listed(self.layers_pattern),
        }
        for field in "target_modules", "exclude_modules":
            patterns[field] = [value] if isinstance(value := getattr(self, field), str) else []
        for field, each in patterns.items():
            for pattern in each:
                try:
                    re.compile(pattern)
                except re.error as error:
                    raise ValueError(f"{field}: {pattern!r} is no regex: {error}") from None

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        """Whether PEFT would adapt it. If not, it leaves that module's tensors unused."""
        wanted, layers = self.target_modules, _listed(self.layers_to_transform)
        if self.exclude_modules and _matches(self.exclude_modules, module):
            return False
        if wanted is None or wanted == "all-linear":
            wanted = [module.rpartition(".")[2]]
        if not _matches(wanted, module):
            return False
        if isinstance(wanted, str) or module in wanted or not layers:
            return True
        lists = [rf"(?:^|.*?\.){name}" for name in _listed(self.layers_pattern or None)]
        for before in lists or [r".*?\.[^.]*"]:
            if found := re.match(rf"{before}\.(?P<layer>\d+)\.", module):
                return int(found["layer"]) in layers
        return False


def _listed(value: list[T] | T | None) -> list[T]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _matches(names: list[str] | str, module: str) -> bool:
    """A string is a regex for the whole name, and a list holds endings."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)


def _by_pattern(values: Mapping[str, T], module: str, default: T) -> T:
    found = (one for key, one in values.items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(found, default)
