"""A response's tools, as the functions that a chat offers the model."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Union

from msgspec import Struct, defstruct, to_builtins

from hookhost_openai_responses.patterns import to_pattern
from hookspecs import RequestError
from hookspecs.chat import ToolName
from hookspecs.validation import log_hint

SEARCH = "tool_search"
INPUT = "input"
"""The one parameter of the function that stands for a custom tool."""
SHOWN = "name", "description", "parameters"
HOSTED = (
    *("apply_patch", "clock", "code_interpreter", "computer", "computer_use_preview"),
    *("file_search", "image_generation", "local_shell", "mcp", "programmatic_tool_calling"),
    *("shell", "video_read", "web_search", "web_search_2025_08_26", "web_search_preview"),
    "web_search_preview_2025_03_11",
)
"""OpenAI runs these itself, or trains its models on them. Other models are not told of them."""


class FunctionTool(Struct, frozen=True, omit_defaults=True, tag="function"):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    input_schema: None = None
    """Another API's name for `parameters`."""


class AnyInput(Struct, frozen=True, tag="text"):
    pass


class Grammar(Struct, frozen=True, tag="grammar"):
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Struct, frozen=True, omit_defaults=True, tag="custom"):
    """Its input is free text."""

    name: ToolName
    description: str | None = None
    format: AnyInput | Grammar | None = None


class Namespace(Struct, frozen=True, tag="namespace"):
    name: ToolName
    tools: list[FunctionTool | CustomTool]
    description: str | None = ""


class SearchTool(Struct, frozen=True, omit_defaults=True, tag=SEARCH):
    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: dict[str, Any] | None = None


class HostedTool(Struct, frozen=True):
    pass


if TYPE_CHECKING:
    AnyHosted = HostedTool
else:
    AnyHosted = Union[*(defstruct(tag, [], bases=(HostedTool,), tag=tag) for tag in HOSTED)]
Tool = FunctionTool | CustomTool | Namespace | SearchTool | AnyHosted


class Offer(NamedTuple):
    namespace: str | None
    name: str
    tool: FunctionTool | CustomTool | SearchTool
    note: str = ""
    """It follows the description."""
    listed: bool = True


class Toolbox:
    """A function has its tool's name, with the namespace only if another tool has that name too."""

    def __init__(self, tools: Iterable[Tool], added: Iterable[Tool], found: Iterable[Tool]) -> None:
        """The input's items have `added` some, and searches have `found` some. Both may repeat.

        What was found is described in the search's result, so that the prompt's start stays cached.
        """
        self._offers = list(offers_of(tools))
        known = {offer[:2] for offer in self._offers}
        for offer in [*offers_of(added), *(one._replace(listed=False) for one in offers_of(found))]:
            if offer[:2] not in known:
                known.add(offer[:2])
                self._offers.append(offer)
        self._counts = Counter(offer.name for offer in self._offers)
        self._by_function = {self.function_name(*offer[:2]): offer for offer in self._offers}

    def find(self, function: str) -> Offer:
        """A chat format may read a call of a function that was not offered."""
        return self._by_function.get(function) or Offer(None, function, FunctionTool(function))

    def function_name(self, namespace: str | None, name: str) -> str:
        return f"{namespace}__{name}" if namespace and self._counts[name] > 1 else name

    def chat_tools(self) -> list[dict[str, Any]]:
        functions = [self._function(one) | {"listed": one.listed} for one in self._offers]
        return [{"type": "function", "function": function} for function in functions]

    def describe(self, tools: Iterable[Tool]) -> str:
        functions = [self._function(offer) for offer in offers_of(tools)]
        shown = [{key: one[key] for key in SHOWN if key in one} for one in functions]
        return f"Functions that you can now call: {json.dumps(shown, ensure_ascii=False)}"

    def _function(self, offer: Offer) -> dict[str, Any]:
        tool = offer.tool
        function = _taking_text(tool) if isinstance(tool, CustomTool) else to_builtins(tool)
        if offer.note:
            function["description"] = f"{function.get('description', '')}\n\n{offer.note}".lstrip()
        fields = {key: one for key, one in function.items() if key not in ("type", "execution")}
        return fields | {"name": self.function_name(*offer[:2])}


def offers_of(tools: Iterable[Tool]) -> Iterator[Offer]:
    for tool in tools:
        match tool:
            case FunctionTool() | CustomTool():
                yield Offer(None, tool.name, tool)
            case Namespace(name, members, description):
                names = ", ".join(member.name for member in members)
                note = f"About {name} ({names}): {description}" if description else ""
                for place, member in enumerate(members):
                    yield Offer(name, member.name, member, "" if place else note)
            case SearchTool("client"):
                yield Offer(None, SEARCH, tool)
            case _:
                log_hint(f"the hosted tool {tool.__struct_config__.tag}")


def _taking_text(tool: CustomTool) -> dict[str, Any]:
    def taking(**keywords: str) -> dict[str, Any]:
        text = {"type": "string", **keywords}
        return {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}

    function: dict[str, Any] = {"name": tool.name, "description": tool.description or ""}
    if not isinstance(grammar := tool.format, Grammar):
        return function | {"parameters": taking(description="The tool's whole input, as text.")}
    try:
        pattern = to_pattern(grammar.syntax, grammar.definition)
    except ValueError as error:
        problem = f"the grammar of the tool {tool.name} cannot be enforced: {error}"
        raise RequestError(problem, "tools") from None
    description = f"Text that matches this {grammar.syntax} grammar:\n{grammar.definition}"
    schemas = {"parameters": taking(description=description)}
    return function | schemas | {"strict_parameters": taking(pattern=pattern)}
