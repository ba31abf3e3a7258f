"""Text that comes in pieces, for parsers that are generators. They yield to wait for more."""

from collections.abc import Callable, Generator
from typing import TypeVar

from hookspecs.formats._markers import Markers

T = TypeVar("T")

Waiting = Generator[None, None, T]
Send = Callable[[str], object]


class Stream:
    def __init__(self) -> None:
        self.text = ""
        """What has come, and has not been taken."""
        self.ended = False

    def take(self, length: int | None = None) -> str:
        taken = self.text[:length]
        self.text = self.text[len(taken) :]
        return taken

    def wait(self, length: int) -> Waiting[bool]:
        """Whether so many characters come."""
        while len(self.text) < length and not self.ended:
            yield
        return len(self.text) >= length

    def wait_for_end(self) -> Waiting[None]:
        while not self.ended:
            yield

    def skip(self, length: int) -> Waiting[bool]:
        came = yield from self.wait(length)
        self.take(length)
        return came

    def skip_space(self) -> Waiting[None]:
        while (yield from self.wait(1)) and self.text[0].isspace():
            self.text = self.text.lstrip()

    def begins(self, text: str, after_space: bool = False) -> Waiting[bool]:
        """Whether this text comes next. It is not taken."""
        while True:
            rest = self.text.lstrip() if after_space else self.text
            if rest.startswith(text) or self.ended or not text.startswith(rest):
                return rest.startswith(text)
            yield

    def until(self, markers: Markers, send: Send, hold_space: bool = False) -> Waiting[str | None]:
        """Send the text before the next marker, and return that marker, or None at the end.

        The marker stays, as does a possible start of one at the end, and with `hold_space`, the
        white space before either.
        """
        while True:
            found, safe = markers.pattern.search(self.text), markers.undecided(self.text)
            marker = found[0] if found and (found.start() < safe or self.ended) else None
            before = self.text[: found.start() if found and marker else safe]
            send(self.take(len(before.rstrip() if hold_space else before)))
            if marker or self.ended:
                return marker
            yield
