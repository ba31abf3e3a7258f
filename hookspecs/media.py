"""Images in prompts. A reader makes their placeholders, and an encoder their rows. Since API 1.1.

The host renders the chat template, keeps what has been encoded in a bounded cache, and makes each
item part of the identity of the KV from its first placeholder on.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from hookspecs.generate import Media

if TYPE_CHECKING:
    from torch import Tensor


class Reading(NamedTuple):
    """One image, as a prompt holds it."""

    text: str
    """It replaces the reader's `marker`, and spells a run of placeholders for each item."""
    items: Sequence[Media]
    """A step encodes at most one of a request's items, so make an item of each tile."""


class MediaReader(Protocol):
    @property
    def marker(self) -> str:
        """What the model's chat template writes for an image."""

    @property
    def max_images(self) -> int:
        """The most that one request may have."""

    def read(self, url: str) -> Reading:
        """It runs on several threads at once, and may block.

        Raise `RequestError` to refuse, and the host adds the image's place in the request. Any
        exception harms only that request.
        """


class MediaEncoder(Protocol):
    def encode(self, data: bytes) -> Tensor:
        """float32 [length, width]: the embeddings of one item's placeholders, from its `data`.

        It runs on rank 0, within the step that prefills the item, and must depend only on `data`
        and the weights. An exception fails only the requests with that item.
        """
