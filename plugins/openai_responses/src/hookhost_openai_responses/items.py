"""The items of a response's input and output, and the chat messages that they amount to."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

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


class ResultItem(Struct, frozen=True, tag="function_call_output"):
    call_id: str
    output: str | list[Text]


class ReasoningItem(Struct, frozen=True, tag="reasoning"):
    content: list[Text] | None = None
    summary: list[Text] = []


class ItemReference(Struct, frozen=True, tag="item_reference"):
    """Stands for an output item of a stored response."""

    id: str


Item = MessageItem | CallItem | ResultItem | ReasoningItem


def to_messages(items: Iterable[Item]) -> list[Message]:
    """An assistant's reasoning, text and calls are one message."""
    messages: list[Message] = []

    def assistant(join: bool = True) -> Message:
        if not (join and messages and messages[-1]["role"] == "assistant"):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match item:
            case MessageItem("assistant", content):
                join = bool(messages) and "content" not in messages[-1]
                assistant(join)["content"] = _text(content)
            case MessageItem(role, content):
                messages.append({"role": role, "content": _text(content)})
            case ReasoningItem(content, summary):
                assistant(join=False)["reasoning"] = _text(content or summary)
            case CallItem(call_id, name, arguments):
                call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
                assistant().setdefault("tool_calls", []).append(call)
            case ResultItem(call_id, output):
                messages.append({"role": "tool", "content": _text(output), "tool_call_id": call_id})
    return messages


def _text(content: str | list[Text]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)
