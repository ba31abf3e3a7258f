"""Text to tokens, and tokens to bytes."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

from hookspecs import RequestError
from hookspecs.context import Encoding
from hookspecs.model_files import read_json
from host.common.model_files import has_tokenizer
from host.common.tokenizer_files import load_tokenizer
from host.engine.structured.vocabulary import Vocabulary
from host.frontend.dummy_tokenizer import dummy_tokenizer
from host.frontend.stops import find_patterns

# Byte-level vocabularies spell a printable byte as itself, and number the others from U+0100.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))
_BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + i): b for i, b in enumerate(_OTHERS)}


def _declared_eos(folder: Path) -> set[int]:
    files = [folder / "generation_config.json", folder / "config.json"]
    configs = [read_json(file) for file in files if file.exists()]
    configs += [config.get("text_config") or {} for config in configs]
    values = (config.get("eos_token_id") for config in configs)
    found: Any = next((value for value in values if value is not None), [])
    return set(found) if isinstance(found, list) else {found}


def _require_encodable(text: str) -> None:
    if re.search("[\ud800-\udfff]", text):
        raise RequestError("the prompt holds half of a surrogate pair", "prompt")


class Tokenizer:
    def __init__(self, model_dir: Path, folder: Path | None = None) -> None:
        """`folder` holds the tokenizer's files, if the model's does not."""
        folder = folder or model_dir
        self.model_dir = model_dir
        self.pretrained = (load_tokenizer if has_tokenizer(folder) else dummy_tokenizer)(folder)
        self._backend = self.pretrained.backend_tokenizer
        added = self._backend.get_added_tokens_decoder()
        self.added_ids: dict[str, int] = {token.content: id for id, token in added.items()}
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self.eos_ids = frozenset({*_declared_eos(model_dir), self.pretrained.eos_token_id} - {None})
        ids = set(self._backend.get_vocab().values())
        self._size = max(ids, default=-1) + 1
        self._gaps = sorted(set(range(self._size)) - ids)
        self.token_bytes = cache(self._token_bytes)
        specials = {added[id].content: id for id in self.special_ids}
        self.stop_patterns = lru_cache(32)(partial(find_patterns, specials))
        # Decoders trim a space from the start of a text, so a token is decoded after another.
        self._anchor = self.encode("a", add_special_tokens=False)
        self._appended = self._count_appended_eos()

    def vocabulary(self) -> Vocabulary:
        size = self._size
        end_token = min((id for id in self.eos_ids if id < size), default=size - 1)
        return Vocabulary(self._backend.to_str(), size, end_token, [*self.added_ids])

    def unknown_ids(self, model_size: int) -> frozenset[int]:
        """The model's tokens that have no text, such as those that pad its vocabulary."""
        return frozenset(
            id for id in chain(self._gaps, range(self._size, model_size)) if id < model_size
        )

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        _require_encodable(text)
        # Unlike `encode`, this releases the GIL.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids[: len(ids) - self._appended] if add_special_tokens else ids

    def encode_batch(self, texts: Sequence[str | tuple[str, str]]) -> Sequence[Encoding]:
        for one in texts:
            _require_encodable(one if isinstance(one, str) else "".join(one))
        return list(self._backend.encode_batch_fast(list(texts)))

    def decode(self, token_ids: Sequence[int]) -> str:
        [text] = self._backend.decode_batch([token_ids], skip_special_tokens=False)
        return str(text)

    def trims_space(self, token_id: int) -> bool:
        """Whether the token's leading space is dropped at a text's start, as SentencePiece does."""
        return self.token_bytes(token_id)[:1] == b" " and self.decode([token_id])[:1] != " "

    def token_text(self, token_id: int) -> str:
        """A token as logprobs spell it. A part of a character is written as escaped bytes."""
        data = self.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _count_appended_eos(self) -> int:
        """Training saves some tokenizers so that they end every text, which a prompt must not."""
        ids = self._backend.encode("a").ids
        return len(list(takewhile(self.eos_ids.__contains__, reversed(ids))))

    def _token_bytes(self, token_id: int) -> bytes:
        text = self.decode([*self._anchor, token_id]).removeprefix(self.decode(self._anchor))
        if "\ufffd" in text:
            piece = self._backend.id_to_token(token_id)
            if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(byte[1])
            if set(piece) <= _BYTE_OF.keys():
                return bytes(_BYTE_OF[letter] for letter in piece)
        return text.encode()
