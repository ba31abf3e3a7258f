"""The latest responses, within a budget of bytes."""

from typing import Any, NamedTuple

import msgspec

from hookhost_openai_responses.items import Item
from hookspecs import RequestError


class Stored(NamedTuple):
    response: bytes
    items: bytes
    """The whole conversation, so that it needs no earlier response."""


class Store:
    """Only the event loop changes it."""

    def __init__(self, mebibytes: int) -> None:
        self._mebibytes = mebibytes
        self._free = mebibytes * 2**20
        self._stored: dict[str, Stored] = {}  # The oldest first.

    def add(self, response: dict[str, Any], inputs: list[Item]) -> None:
        """The newest is kept even if it alone is over the budget."""
        encode = msgspec.json.encode
        stored = Stored(encode(response), encode([*inputs, *response["output"]]))
        self._free -= sum(map(len, stored))
        while self._free < 0 and self._stored:
            self.delete(next(iter(self._stored)))
        self._stored[response["id"]] = stored

    def response(self, id: str) -> bytes:
        return self._find(id, "response_id").response

    def items(self, id: str) -> list[Item]:
        return msgspec.json.decode(self._find(id, "previous_response_id").items, type=list[Item])

    def delete(self, id: str) -> None:
        self._free += sum(map(len, self._find(id, "response_id")))
        del self._stored[id]

    def _find(self, id: str, field: str) -> Stored:
        if not (stored := self._stored.get(id)):
            reason = f"the server keeps the latest {self._mebibytes} MiB, until it stops"
            raise RequestError(f"no response {id[:80]!r} is stored; {reason}", field, 404)
        return stored
