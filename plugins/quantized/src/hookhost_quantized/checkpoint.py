"""Presents a quantized folder under the names of its plain checkpoint."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from hookhost_quantized.awq import Awq
from hookhost_quantized.compressed_tensors import CompressedTensors
from hookhost_quantized.files import Files
from hookhost_quantized.fp8 import Fp8
from hookhost_quantized.gptq import Gptq
from hookhost_quantized.module import Format, Matrix, Module
from hookhost_quantized.mxfp4 import Mxfp4
from hookhost_quantized.packing import FP8
from hookspecs import ConfigError, RequestError
from hookspecs.checkpoints import QuantizedMatrix, StoredTensor
from hookspecs.models import ModelConfig
from hookspecs.validation import convert

FORMATS: dict[str, type[Format]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
}
ANY_FAMILY = ModelConfig(vocab_size=1)
"""Tells which towers are skipped, since the model's own family is chosen after its checkpoint."""
TABLE = re.compile(r"(.*\.(?:ngram_embedding|embed_tokens_per_layer))(?:\.shard_\d+)?\.weight")
ACTIVATION_SCALE = re.compile(
    r".*(\.|_proj_)(input|input_global|output|activation|q|k|v|kv|prob)_(scale|zero_point)"
)


def open_checkpoint(folder: Path, raw_config: Mapping[str, Any]) -> "QuantizedCheckpoint | None":
    """None if the method is another plugin's, or the host can read every tensor by itself."""
    text = raw_config.get("text_config")
    config = {**(text if isinstance(text, Mapping) else {}), **raw_config}
    section = config.get("quantization_config")
    method = section.get("quant_method") if isinstance(section, Mapping) else None
    if not (kind := FORMATS.get(str(method))):
        return None
    try:
        format = convert(section, kind)
    except RequestError as error:
        raise ConfigError(f"config.json: quantization_config: {error}") from None
    files = Files(folder)
    checkpoint = QuantizedCheckpoint(files, format, config)
    return None if checkpoint.stored == files.stored else checkpoint


class QuantizedCheckpoint:
    """Implements `Checkpoint`. Shapes and types are checked before any matrix is read."""

    def __init__(self, files: Files, format: Format, config: Mapping[str, Any]) -> None:
        self.stored = dict(files.stored)
        self._files, self._config = files, config
        self._readers: dict[str, Callable[[], QuantizedMatrix]] = {}
        for name in sorted(filter(ANY_FAMILY.weight_name, files.misplaced)):
            raise ConfigError(
                f"the index puts {name} in {files.misplaced[name].name}, which lacks it"
            )
        used = {name: one for name, one in self.stored.items() if ANY_FAMILY.weight_name(name)}
        # The host reads FP8 tables itself, and only as they are can they be offloaded.
        tables = {m[1] for n in used if (m := TABLE.fullmatch(n)) and used[n].dtype == FP8}
        within_tables = tuple(f"{table}." for table in tables)
        prefixes = {format.prefix(name, one) for name, one in used.items()}
        for prefix in sorted(filter(None, prefixes)):
            if not prefix.startswith(within_tables):
                self._add(module := Module(files, prefix), format.matrix(module))
        for name in filter(ACTIVATION_SCALE.fullmatch, used):
            del self.stored[name]

    def read(self, name: str) -> Tensor | QuantizedMatrix:
        return self._readers[name]() if name in self._readers else self._files.read(name)

    def _add(self, module: Module, matrix: Matrix) -> None:
        for name in module.tensors:
            del self.stored[name]
        parts = module.parts(matrix.shape[0], self._config.get("model_type") == "gpt_oss")
        for name, expert, rows in parts:
            if name in self.stored:
                raise ConfigError(f"the checkpoint has {name} both quantized and plain")
            shape = len(range(matrix.shape[0])[rows]), matrix.shape[1]
            self.stored[name] = StoredTensor(shape, None, max(module.nbytes // len(parts), 1))
            self._readers[name] = partial(_read_part, module, matrix, expert, rows)


def _read_part(module: Module, matrix: Matrix, expert: int | None, rows: slice) -> QuantizedMatrix:
    return matrix.unpack(partial(module.read, expert=expert)).take_rows(rows)
