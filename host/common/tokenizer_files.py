"""Loads the tokenizer in a folder."""

import codecs
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers

from hookspecs import ConfigError
from hookspecs.validation import describe

EDITED_BY_HAND = {
    "chat_template.jinja",
    "config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
}


def load_tokenizer(folder: Path) -> Any:
    try:
        tokenizer = _load(folder)
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise ConfigError(f"cannot load the tokenizer in {folder}: {describe(error)}") from None
    return tokenizer


def _load(folder: Path) -> Any:
    # AutoTokenizer imports torch, which costs seconds, so it is only for the older formats.
    modern = (folder / "tokenizer.json").exists()
    loader = transformers.PreTrainedTokenizerFast if modern else transformers.AutoTokenizer
    with TemporaryDirectory() as view:
        for file in folder.absolute().iterdir():
            _link_without_mark(file, Path(view, file.name))
        return loader.from_pretrained(view)


def _link_without_mark(file: Path, link: Path) -> None:
    """transformers takes a byte-order mark for text."""
    if file.name in EDITED_BY_HAND:
        with file.open("rb") as source:
            if source.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8:
                link.write_bytes(source.read())
                return
    link.symlink_to(file)
