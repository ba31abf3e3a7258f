"""The latest responses, within a budget of bytes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from hookhost_openai_responses.items import Item
from hookspecs import RequestError


class Stored(NamedTuple):
    response: bytes
    items: bytes
    """The whole conversation, so that it needs no earlier response."""
    output: dict[str, bytes]
    """Each of its output items, by id."""

    @property
    def size(self) -> int:
        return sum(map(len, [self.response, self.items, *self.output.values()]))


class Store:
    """Only the event loop changes it."""

    def __init__(self, mebibytes: int) -> None:
        self._mebibytes = mebibytes
        self._free = mebibytes * 2**20
        self._stored: dict[str, Stored] = {}  # The oldest first.
        self._output: dict[str, bytes] = {}

    def add(self, response: dict[str, Any], inputs: list[Item]) -> None:
        """The newest is kept even if it alone is over the budget."""
        encode = msgspec.json.encode
        output = {item["id"]: encode(item) for item in response["output"]}
        stored = Stored(encode(response), encode([*inputs, *response["output"]]), output)
        self._free -= stored.size
        while self._free < 0 and self._stored:
            self.delete(next(iter(self._stored)))
        self._stored[response["id"]] = stored
        self._output |= output

    def response(self, id: str) -> bytes:
        return self._find(id, "response_id").response

    def items(self, id: str) -> list[Item]:
        return msgspec.json.decode(self._find(id, "previous_response_id").items, type=list[Item])

    def item_reader(self) -> Callable[[str], Item]:
        """For one request, whose references may together be as large as the store."""
        room = self._mebibytes * 2**20

        def read(id: str) -> Item:
            nonlocal room
            if not (item := self._output.get(id)):
                raise self._missing("item", id, "input")
            if (room := room - len(item)) < 0:
                raise RequestError(f"input refers to over {self._mebibytes} MiB of items", "input")
            found: Item = msgspec.json.decode(item, type=Item)
            return found

        return read

    def delete(self, id: str) -> None:
        stored = self._find(id, "response_id")
        self._free += stored.size
        del self._stored[id]
        for item_id in stored.output:
            del self._output[item_id]

    def _find(self, id: str, field: str) -> Stored:
        if not (stored := self._stored.get(id)):
            raise self._missing("response", id, field)
        return stored

    def _missing(self, kind: str, id: str, field: str) -> RequestError:
        reason = f"the server keeps the latest {self._mebibytes} MiB, until it stops"
        return RequestError(f"no {kind} {id[:80]!r} is stored; {reason}", field, 404)
