"""The shapes of replies, for `/openapi.json`."""

from typing import Any, Literal

from msgspec import Struct


class Usage(Struct):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class OutputItem(Struct):
    """A message or reasoning has `content`, and a call some of the other fields."""

    id: str
    type: Literal["message", "reasoning", "function_call", "custom_tool_call", "tool_search_call"]
    content: list[dict[str, Any]] = []
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str | dict[str, Any] = ""
    input: str = ""


class ResponseObject(Struct):
    """It also repeats the request's settings."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    output: list[OutputItem]
    error: dict[str, str] | None
    incomplete_details: dict[str, str | None] | None
    usage: Usage | None


class StreamEvent(Struct):
    """Its other fields depend on its type, as in OpenAI's API."""

    type: str
    sequence_number: int
    response: ResponseObject | None = None
    item: OutputItem | None = None
    delta: str = ""
