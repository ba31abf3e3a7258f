"""A worker's half: turns an adapter's tensors into a variant of the model."""

import logging
import re
from collections.abc import Collection
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from hookhost_lora.config import MERGE, AdapterConfig
from hookhost_lora.files import CONFIG, find_adapter, naming, weights_file
from hookspecs import Model, RequestError
from hookspecs.validation import describe

logger = logging.getLogger(__name__)

FACTOR = re.compile(r"(?P<module>.+)\.lora_[AB]\.weight")
NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class Loader:
    def __init__(self, model: Model, logs: bool) -> None:
        self._model = model
        self._logs = logs

    def load(self, name: str, path: str, replace: bool = False) -> None:
        if name in self._model.variant_names and not replace:
            raise RequestError(
                f"the adapter {name!r} is loaded already; unload it, or set load_inplace"
            )
        with naming(name):
            config = AdapterConfig.read(folder := find_adapter(path))
            tensors = _read_tensors(weights_file(folder))
            found = {key: FACTOR.fullmatch(key) for key in tensors}
            for key in [key for key, factor in found.items() if not factor]:
                self._require_unchanged(key, tensors.pop(key))
            modules = dict.fromkeys(factor["module"] for factor in found.values() if factor)
            self._require_every_layer(config, modules)
            matrices = {
                f"{module}.weight": _factors(config, module, tensors)
                for module in filter(config.targets, modules)
            }
            self._model.add_variant(name, matrices)
        if self._logs:
            base = config.base_model_name_or_path or "an unnamed model"
            logger.info("Loading the adapter %r from %r, which was made for %r", name, path, base)

    def unload(self, name: str) -> None:
        if name not in self._model.variant_names:
            raise RequestError(f"no adapter {name!r} is loaded", status=404)
        self._model.remove_variant(name)
        if self._logs:
            logger.info("Unloading the adapter %r", name)

    def _require_unchanged(self, key: str, tensor: Tensor) -> None:
        """PEFT saves the whole head and embedding beside an adapter of either."""
        if ".lora_" in key:
            raise RequestError(f"{key} is not a factor of a linear layer; {MERGE}")
        served = self._model.get_parameter(key.replace(".base_layer.", "."))
        if not tensor.to(served.dtype).equal(served):
            raise RequestError(f"it holds all of {key}, and the served model's differs; {MERGE}")

    def _require_every_layer(self, config: AdapterConfig, modules: Collection[str]) -> None:
        """An adapter for a shallower model of the same width has no shape that would be wrong."""
        kinds = {NUMBER.sub("", module) for module in modules}
        for weight in self._model.weight_shapes:
            module = weight.removesuffix(".weight")
            if module not in modules and NUMBER.sub("", module) in kinds and config.targets(module):
                raise RequestError(
                    f"it lacks {module}, which is among its target_modules, so it is for another "
                    "model"
                )


def _read_tensors(file: Path) -> dict[str, Tensor]:
    """By their names in the model. An older file is a pickle, of which no code is run."""
    try:
        if file.suffix == ".bin":
            stored = torch.load(file, map_location="cpu", weights_only=True)
        else:
            stored = load_file(file, backend="pread")  # A trainer may write over it meanwhile.
        return {key.removeprefix("base_model.model."): one.float() for key, one in stored.items()}
    except Exception as error:  # Unpickling can raise anything.
        raise RequestError(f"cannot read {file}: {describe(error):.300}") from None


def _factors(
    config: AdapterConfig, module: str, tensors: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """A, and B with the scale in it."""
    try:
        a, b = (tensors.pop(f"{module}.lora_{which}.weight") for which in "AB")
    except KeyError as missing:
        raise RequestError(f"it lacks the tensor {missing.args[0]}") from None
    if a.shape[:1] != (rank := config.rank(module),):
        raise RequestError(
            f"{module}.lora_A has shape {tuple(a.shape)}, but r and rank_pattern in {CONFIG} "
            f"give it rank {rank}"
        )
    return a, b * config.scale(module)
