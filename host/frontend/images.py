"""A chat's images, on their way from its messages, through its template, into its prompt.

An image travels in its message's text, as the model's marker and a tag that no client can guess.
So messages may be joined and moved, and a marker that a user has typed stays text.
"""

import re
import secrets
from collections.abc import Iterator, Mapping
from itertools import chain, repeat
from typing import Annotated, Any

from msgspec import Meta, Struct

from hookspecs import Media, MediaReader, Reading, RequestError
from host.frontend.tokenizer import Tokenizer
from host.frontend.traits import Turn
from host.plugins.errors import blame_request
from host.runtime.validate import NO_MEDIA


class ImageUrl(Struct, frozen=True):
    url: str


class ImagePart(Struct, frozen=True, tag="image_url"):
    image_url: ImageUrl | str
    place: Annotated[str, Meta(max_length=80)] | None = None
    """What errors call it, if a plugin has translated it from another API."""


def has_images(fields: Mapping[str, Any]) -> bool:
    """Of fields that have not been validated."""
    messages = fields.get("messages")
    return isinstance(messages, list) and any(
        isinstance(part, dict) and part.get("type") == "image_url"
        for message in messages
        if isinstance(message, dict) and isinstance(message.get("content"), list)
        for part in message["content"]
    )


class Images:
    """Those of one request."""

    def __init__(self, reader: tuple[str, MediaReader] | None) -> None:
        """`reader` comes with its plugin's name."""
        self._reader = reader
        self._marker = reader[1].marker if reader else ""
        self._secret = secrets.token_hex(8)
        self._urls: list[tuple[str, str]] = []  # Each after its place.

    def __bool__(self) -> bool:
        return bool(self._urls)

    def add(self, part: ImagePart, place: str) -> str:
        """Returns the text that stands for it in its message."""
        place, source = part.place or place, part.image_url
        if not self._reader:
            raise RequestError(f"{place}: {NO_MEDIA}", "messages")
        if len(self._urls) >= (most := self._reader[1].max_images):
            raise RequestError(f"{place}: a request may have at most {most} image(s)", "messages")
        self._urls.append((place, source if isinstance(source, str) else source.url))
        return self._marker + self._tag(len(self._urls) - 1)

    def as_parts(self, turn: Turn) -> Turn:
        """A user's message, for a template that writes the markers itself."""
        pieces = re.split(f"{re.escape(self._marker)}({self._tag('[0-9]+')})", turn["content"])
        if turn["role"] != "user" or not pieces[1:]:
            return turn
        parts = []
        for number, text in enumerate(pieces):
            parts += [{"type": "image"}] * (number % 2)
            parts += [{"type": "text", "text": text}] * bool(text)
        return turn | {"content": parts}

    def expand(self, rendered: str) -> Iterator[tuple[str, Reading | None]]:
        """Cut a rendered chat into texts, each with the image that follows it."""
        *pieces, rest = re.split(self._tag("([0-9]+)"), rendered)
        numbers = [*map(int, pieces[1::2])]
        marked = {n for n, text in zip(numbers, pieces[::2], strict=True) if self._marker in text}
        for number, (place, _) in enumerate(self._urls):
            if number not in marked:
                raise RequestError(f"{place}: the chat template leaves it out", "messages")
        after = ""
        for number, text in zip(numbers, pieces[::2], strict=True):
            before, _, following = text.rpartition(self._marker)
            yield after + before, self._read(*self._urls[number])
            after = following
        yield after + rest, None

    def _read(self, place: str, url: str) -> Reading:
        assert self._reader
        try:
            with blame_request(self._reader[0], "its media reader"):
                return self._reader[1].read(url)
        except RequestError as error:
            raise RequestError(f"{place}: {error}", "messages", error.status) from None

    def _tag(self, number: object) -> str:
        return f"{self._secret}x{number}x"


def spell_typed(
    tokens: list[int], pieces: list[tuple[str, Reading | None]], tokenizer: Tokenizer
) -> list[int]:
    """Turn the placeholders that stand for no image into the tokens of their letters."""
    for id in {item.placeholder for _, image in pieces if image for item in image.items}:
        name = tokenizer.decode([id])
        letters = [*tokenizer.encode(name[:1], False), *tokenizer.encode(name[1:], False)]
        meanings = chain.from_iterable(
            chain(repeat(letters, text.count(name)), repeat([id], image.text.count(name)))
            if image
            else repeat(letters)
            for text, image in pieces
        )
        tokens = [new for old in tokens for new in (next(meanings) if old == id else [old])]
    return tokens


def keep_last(tokens: list[int], media: list[Media], keep: int) -> tuple[list[int], list[Media]]:
    """An item that would be cut is dropped whole."""
    runs = [at for at, id in enumerate(tokens) if any(id == item.placeholder for item in media)]
    start, media = max(len(tokens) - keep, 0), media[:]
    while runs and runs[0] < start:
        length = media.pop(0).length
        start, runs = max(start, runs[length - 1] + 1), runs[length:]
    return tokens[start:], media
