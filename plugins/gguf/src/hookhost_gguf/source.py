"""Describes a GGUF model in a folder, as Hugging Face would. It runs in the launcher."""

import logging
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from hookhost_gguf.blocks import FLOATS, LAYOUTS, is_readable
from hookhost_gguf.families import model_config
from hookhost_gguf.files import find_files, join
from hookhost_gguf.header import Header, read_header
from hookhost_gguf.index import Entry, write_index
from hookhost_gguf.rope import restore_rope
from hookhost_gguf.tensors import build_index
from hookhost_gguf.tokenizer import require_known, tokenizer_config, tokenizer_json
from hookhost_gguf.vocabulary import Vocabulary
from hookspecs import Config, ConfigError

logger = logging.getLogger(__name__)

GIB = 1 << 30


class Model(NamedTuple):
    header: Header
    config: dict[str, Any]
    tensors: dict[str, Entry]
    vocabulary: Vocabulary


def prepare(config: Config, scratch: Path) -> Path | None:
    inspect = partial(_inspect, needs_tokenizer=not config.tokenizer)
    if not (paths := find_files(config.model, inspect, config.revision)):
        return None
    model = inspect([read_header(path) for path in paths])
    restore_rope(model.header, model.config)
    files = {"config": model.config, "generation_config": model.vocabulary.generation_config()}
    if not config.tokenizer:
        files["tokenizer"] = tokenizer_json(model.vocabulary)
        files["tokenizer_config"] = tokenizer_config(model.vocabulary)
    for name, content in files.items():
        (scratch / f"{name}.json").write_bytes(msgspec.json.encode(content))
    write_index(scratch, model.tensors)
    if not Path(config.model).is_file():
        logger.info("%s is %s", config.model, paths[0])
    _warn_of_expansion(model.tensors, config.dtype)
    return scratch


def _inspect(parts: list[Header], needs_tokenizer: bool) -> Model:
    """All that the headers alone can tell, or refuse."""
    header = join(parts)
    config = model_config(header)
    for name, span in header.tensors.items():
        if not is_readable(span.type):
            raise ConfigError(
                f"{span.file}: the tensor {name} has the type {span.type}, which is not "
                "supported; use another quantization, such as Q4_K_M"
            )
    vocabulary = Vocabulary(header)
    if needs_tokenizer:
        require_known(vocabulary)
    return Model(header, config, build_index(header, config), vocabulary)


def _warn_of_expansion(index: dict[str, Entry], dtype: str) -> None:
    kept = FLOATS.keys() | LAYOUTS.keys()
    if not (spans := [s for entry in index.values() for s in entry.spans if s.type not in kept]):
        return
    dtype, each = ("float32", 4) if dtype in ("auto", "float32") else (dtype, 2)
    logger.warning(
        "No kernel runs %s as it is stored, so %.2f GiB of the file takes %.2f GiB in %s; %s",
        " or ".join(sorted({span.type for span in spans})),
        sum(span.size for span in spans) / GIB,
        sum(span.weights for span in spans) * each / GIB,
        dtype,
        "a Q4_K_M file would stay packed" + (", and --dtype float16 halves this" * (each == 4)),
    )
