"""Turns a stream of tokens into text that is safe to send."""

import codecs
from collections.abc import Set

from host.frontend.tokenizer import Tokenizer


class Detokenizer:
    """Decodes incrementally, and holds back the bytes of an incomplete character."""

    def __init__(
        self, tokenizer: Tokenizer, skipped: Set[int] = frozenset(), begins_text: bool = False
    ) -> None:
        """Without `begins_text`, the tokens continue a text, so the first keeps its space."""
        self.length = 0  # Characters decoded so far.
        self._tokenizer = tokenizer
        self.skipped = skipped
        self._at_start = begins_text
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token_id: int) -> str:
        if token_id in self.skipped:
            return ""
        text = self._utf8.decode(self._tokenizer.token_bytes(token_id))
        if self._at_start and self._tokenizer.trims_space(token_id):
            text = text[1:]
        self._at_start = False
        self.length += len(text)
        return text

    def finish(self) -> str:
        return self._utf8.decode(b"", final=True)
