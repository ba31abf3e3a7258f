"""Finds out which conversations a chat template renders whole, by trying small ones."""

import re
from functools import cached_property
from typing import Any

from hookspecs import ChatTemplate

Turn = dict[str, Any]

EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
SHORT_ID = "call00001"
"""Mistral's templates take no other length."""
PARAMETERS = {"type": "object", "properties": {"x": {"type": "string"}}}


def _tools(**fields: str) -> list[dict[str, Any]]:
    return [{"type": "function", "function": {"name": "probe", "parameters": PARAMETERS, **fields}}]


class Traits:
    """Each says that a shape of conversation is neither refused, nor dropped, nor reordered."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    @cached_property
    def system(self) -> bool:
        return self._keeps("system user")

    @cached_property
    def two_systems(self) -> bool:
        return self._keeps("system system user")

    @cached_property
    def late_system(self) -> bool:
        return self._keeps("user assistant system user") and self._keeps("user system")

    @cached_property
    def any_order(self) -> bool:
        """Whether the user and the assistant need not take turns."""
        return self._keeps("user user assistant assistant user")

    @cached_property
    def any_start(self) -> bool:
        """Whether the assistant may speak first."""
        shape = "call tool user" if self.calls else "assistant user"
        return self._keeps("assistant user") and self._keeps(shape, with_tools=self.tools)

    @cached_property
    def no_user(self) -> bool:
        return self._keeps("system", with_tools=self.tools) and self._keeps("assistant")

    @cached_property
    def tools(self) -> bool:
        return "probe" in self._template.probe([_turn("user", 0)], _tools(description="A sample."))

    @cached_property
    def undescribed_tools(self) -> bool:
        return "probe" in self._template.probe([_turn("user", 0)], _tools())

    @cached_property
    def calls(self) -> bool:
        return self._keeps("user call tool")

    @cached_property
    def object_arguments(self) -> bool:
        """If not, arguments must be JSON text."""
        return self._keeps("user call tool", as_text=False)

    @cached_property
    def any_call_id(self) -> bool:
        return self._keeps("user call tool", id="call_" + "0" * 32)

    @cached_property
    def several_calls(self) -> bool:
        return self._keeps("user calls tool tool")

    @cached_property
    def text_with_calls(self) -> bool:
        return self._keeps("user text_and_call tool text_and_call tool assistant user")

    @cached_property
    def lone_results(self) -> bool:
        """Whether a tool's result needs no call before it."""
        return self._keeps("user assistant tool")

    @cached_property
    def image_parts(self) -> bool:
        """Whether it writes something of its own for an image among a message's parts."""
        first, second = ({"type": "text", "text": f"text{number}"} for number in range(2))
        turn = {"role": "user", "content": [first, {"type": "image"}, second]}
        text = self._template.probe([turn])
        return bool(re.search(r"text0\s*\S.*text1", text, re.DOTALL)) and "'type'" not in text

    def _keeps(
        self, shape: str, id: str = SHORT_ID, as_text: bool | None = None, with_tools: bool = False
    ) -> bool:
        kinds = shape.split()
        if as_text is None:
            as_text = "call" in shape and not self.object_arguments
        turns = [_turn(kind, number, id, as_text) for number, kind in enumerate(kinds)]
        words = [[turn["content"], *map(_name, turn.get("tool_calls", ()))] for turn in turns]
        wanted = [word for group in words for word in group if word]
        text = self._template.probe(turns, _tools(description="A sample.") if with_tools else ())
        in_order = re.search(".*".join(wanted), text, re.DOTALL)
        return bool(in_order) and (not with_tools or "probe" in text)


def _name(call: dict[str, Any]) -> str:
    return str(call["function"]["name"])


def _turn(kind: str, number: int, id: str = SHORT_ID, as_text: bool = False) -> Turn:
    text = f"text{number}"
    if "call" not in kind:
        return {"role": kind, "content": text} | ({"tool_call_id": id} if kind == "tool" else {})
    arguments = '{"x": "y"}' if as_text else {"x": "y"}
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for name in ["first_call", "second_call"][: 1 + (kind == "calls")]
    ]
    return {"role": "assistant", "content": text * (kind == "text_and_call"), "tool_calls": calls}
