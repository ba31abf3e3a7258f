"""Turns a stream of tokens into text that is safe to send."""

import codecs
from collections.abc import Sequence, Set

from host.frontend.tokenizer import Tokenizer


class Detokenizer:
    """Decodes incrementally, and holds back the bytes of an incomplete character."""

    def __init__(self, tokenizer: Tokenizer, skipped: Set[int] = frozenset()) -> None:
        self.length = 0  # Characters decoded so far.
        self._tokenizer = tokenizer
        self._skipped = skipped
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        text = self._utf8.decode(self._tokenizer.token_bytes(token_id))
        self.length += len(text)
        return text

    def finish(self) -> str:
        return self._utf8.decode(b"", final=True)


class StopStrings:
    """Finds stop strings, and holds back text that may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._stops = stops
        self._held = ""

    def push(self, new: str, may_stop: bool = True) -> str:
        """The text that can be sent now."""
        if not self._stops:
            return new
        text, seen = self._held + new, len(self._held)
        if may_stop:
            found = [(text.find(stop, max(seen - len(stop) + 1, 0)), stop) for stop in self._stops]
            if hits := [hit for hit in found if hit[0] >= 0]:
                (start, self.found), self._held = min(hits), ""
                return text[:start]
        safe = possible_start(text, self._stops)
        self._held = text[safe:]
        return text[:safe]

    def release(self) -> str:
        held, self._held = self._held, ""
        return held


def possible_start(text: str, markers: Sequence[str]) -> int:
    """Where the longest end of `text` that could grow into a marker begins."""
    for start in range(max(len(text) - max(map(len, markers)) + 1, 0), len(text)):
        end = text[start:]
        if any(marker.startswith(end) for marker in markers):
            return start
    return len(text)
