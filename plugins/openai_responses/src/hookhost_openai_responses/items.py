"""The items of a response's input and output, and the chat messages that they amount to."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

from hookhost_openai_responses.tools import INPUT, SEARCH, Tool, Toolbox

Message = dict[str, Any]
TextType = Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]


class Text(Struct, frozen=True):
    type: TextType
    text: str


class Part(Struct, frozen=True, omit_defaults=True):
    """A text or an image."""

    type: Literal[TextType, "input_image"]
    text: str | None = None
    image_url: str | None = None

    def __post_init__(self) -> None:
        needed = "image_url" if self.type == "input_image" else "text"
        if getattr(self, needed) is None:
            raise ValueError(f"{needed} is required")


class MessageItem(Struct, frozen=True, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part]


class CallItem(Struct, frozen=True, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class CustomCallItem(Struct, frozen=True, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class SearchCallItem(Struct, frozen=True, tag="tool_search_call"):
    arguments: dict[str, Any]
    call_id: str | None = None


class ResultItem(Struct, frozen=True, tag="function_call_output"):
    call_id: str
    output: str | list[Part]


class CustomResultItem(ResultItem, frozen=True, tag="custom_tool_call_output"):
    pass


class ToolsItem(Struct, frozen=True, tag="additional_tools"):
    tools: list[Tool]


class SearchResultItem(ToolsItem, frozen=True, tag="tool_search_output"):
    call_id: str | None = None


class ReasoningItem(Struct, frozen=True, tag="reasoning"):
    content: list[Text] | None = None
    summary: list[Text] | None = None


class ItemReference(Struct, frozen=True, tag="item_reference"):
    """Stands for an output item of a stored response."""

    id: str


Item = (
    MessageItem
    | ReasoningItem
    | CallItem
    | CustomCallItem
    | SearchCallItem
    | ResultItem
    | CustomResultItem
    | SearchResultItem
    | ToolsItem
)


def tools_in(items: Iterable[Item], kind: type[ToolsItem]) -> list[Tool]:
    return [tool for item in items if type(item) is kind for tool in item.tools]


def to_messages(items: Iterable[Item], toolbox: Toolbox, earlier: int = 0) -> list[Message]:
    """An assistant's reasoning, text and calls are one message. `earlier` items were stored."""
    messages: list[Message] = []

    def assistant(join: bool = True) -> Message:
        if not (join and messages and messages[-1]["role"] == "assistant"):
            messages.append({"role": "assistant"})
        return messages[-1]

    def add_call(id: str | None, namespace: str | None, name: str, arguments: object) -> None:
        function = {"name": toolbox.function_name(namespace, name), "arguments": arguments}
        assistant().setdefault("tool_calls", []).append({"id": id or "", "function": function})

    def add_result(id: str | None, content: object) -> None:
        messages.append({"role": "tool", "content": content, "tool_call_id": id or ""})

    for number, item in enumerate(items, -earlier):
        place = f"input[{number}]" if number >= 0 else f"previous_response_id[{number + earlier}]"
        match item:
            case MessageItem("assistant", content):
                join = bool(messages) and "content" not in messages[-1]
                assistant(join)["content"] = _content(content, f"{place}.content")
            case MessageItem(role, content):
                messages.append({"role": role, "content": _content(content, f"{place}.content")})
            case ReasoningItem(content, summary):
                assistant(join=False)["reasoning"] = "\n".join(
                    part.text for part in content or summary or []
                )
            case CallItem(call_id, name, arguments, namespace):
                add_call(call_id, namespace, name, arguments)
            case CustomCallItem(call_id, name, text, namespace):
                add_call(call_id, namespace, name, {INPUT: text})
            case SearchCallItem(arguments, call_id):
                add_call(call_id, None, SEARCH, arguments)
            case ResultItem(call_id, output):
                add_result(call_id, _content(output, f"{place}.output"))
            case SearchResultItem(tools, call_id):
                add_result(call_id, toolbox.describe(tools))
    return messages


def _content(content: str | list[Part], place: str) -> object:
    if isinstance(content, str):
        return content
    return [
        {"type": "image_url", "image_url": part.image_url, "place": f"{place}[{at}]"}
        if part.type == "input_image"
        else {"type": "text", "text": part.text}
        for at, part in enumerate(content)
    ]
