"""The items of a response's input and output, and the chat messages that they amount to."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

from hookhost_openai_responses.tools import INPUT, SEARCH, Tool, Toolbox

Message = dict[str, Any]


class Text(Struct, frozen=True):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class MessageItem(Struct, frozen=True, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Text]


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
    output: str | list[Text]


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


def to_messages(items: Iterable[Item], toolbox: Toolbox) -> list[Message]:
    """An assistant's reasoning, text and calls are one message."""
    messages: list[Message] = []

    def assistant(join: bool = True) -> Message:
        if not (join and messages and messages[-1]["role"] == "assistant"):
            messages.append({"role": "assistant"})
        return messages[-1]

    def add_call(id: str | None, namespace: str | None, name: str, arguments: object) -> None:
        function = {"name": toolbox.function_name(namespace, name), "arguments": arguments}
        assistant().setdefault("tool_calls", []).append({"id": id or "", "function": function})

    def add_result(id: str | None, text: str) -> None:
        messages.append({"role": "tool", "content": text, "tool_call_id": id or ""})

    for item in items:
        match item:
            case MessageItem("assistant", content):
                join = bool(messages) and "content" not in messages[-1]
                assistant(join)["content"] = _text(content)
            case MessageItem(role, content):
                messages.append({"role": role, "content": _text(content)})
            case ReasoningItem(content, summary):
                assistant(join=False)["reasoning"] = _text(content or summary or [])
            case CallItem(call_id, name, arguments, namespace):
                add_call(call_id, namespace, name, arguments)
            case CustomCallItem(call_id, name, text, namespace):
                add_call(call_id, namespace, name, {INPUT: text})
            case SearchCallItem(arguments, call_id):
                add_call(call_id, None, SEARCH, arguments)
            case ResultItem(call_id, output):
                add_result(call_id, _text(output))
            case SearchResultItem(tools, call_id):
                add_result(call_id, toolbox.describe(tools))
    return messages


def _text(content: str | list[Text]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)
