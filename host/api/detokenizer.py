"""Turns a stream of tokens into text that is safe to send."""

import codecs
from collections.abc import Sequence

from host.api.tokenizer import Tokenizer


class Detokenizer:
    """Holds back part of a character, and text that may yet turn out to begin a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, skip_special_tokens: bool, stops: Sequence[str] = ()
    ) -> None:
        self.length = 0  # Characters decoded so far, held ones included.
        self.stopped_by: str | None = None
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._stops = stops
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, token_id: int, may_stop: bool = True) -> str:
        """The text that this token releases."""
        if token_id in self._skipped:
            return ""
        new = self._utf8.decode(self._tokenizer.token_bytes(token_id))
        self.length += len(new)
        text, seen = self._held + new, len(self._held)
        if may_stop:
            found = [(text.find(stop, max(seen - len(stop) + 1, 0)), stop) for stop in self._stops]
            if hits := [hit for hit in found if hit[0] >= 0]:
                start, self.stopped_by = min(hits)
                return text[:start]
        safe = min((_possible_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """Whatever is still held."""
        return "" if self.stopped_by else self._held + self._utf8.decode(b"", final=True)


def _possible_start(text: str, stop: str) -> int:
    """Where the longest unfinished `stop` begins at the end of `text`."""
    start = max(len(text) - len(stop) + 1, 0)
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return start
        start += 1
    return len(text)
