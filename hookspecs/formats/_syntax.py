"""What each way of writing arguments provides."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from hookspecs.formats._rules import Rules
    from hookspecs.formats._schemas import Schema
    from hookspecs.formats._stream import Send, Stream, Waiting


class Follows(NamedTuple):
    """What may come after a call's arguments."""

    next_call: str
    """Its tail, the separator, and the next call's opener."""
    last: str
    """Its tail, and the end of all calls."""


class Syntax(ABC):
    """Its methods are for this package alone."""

    @property
    @abstractmethod
    def _opening(self) -> str:
        """The fixed text with which arguments begin, if there are any."""

    @property
    def _example(self) -> str:
        return self._write({"KEY": "VALUE"})

    @abstractmethod
    def _write(self, arguments: Mapping[str, Any]) -> str: ...

    @abstractmethod
    def _read(self, body: str, schema: Schema, closed: bool) -> dict[str, Any]:
        """Arguments that no grammar has constrained. It raises `ValueError` if they are malformed.

        With `closed`, the call's tail follows, so the last value may lack its own closing marker.
        """

    @abstractmethod
    def _rule(self, rules: Rules, schema: Schema, follows: Follows) -> str:
        """An expression for the arguments. It raises `Unsupported` if there is none."""

    @abstractmethod
    def _stream(
        self, stream: Stream, schema: Schema, follows: Follows, send: Send
    ) -> Waiting[bool]:
        """Take what `_rule` allows, and send it as JSON. False if the text is cut short."""


def to_json(value: object) -> str:
    """With a space after each separator, as models have seen it."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return text.encode().decode()  # Half of a surrogate pair is a `ValueError` too.
