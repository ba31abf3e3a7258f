"""The shapes of replies, for `/openapi.json`."""

from typing import Any, Literal

from msgspec import Struct


class Usage(Struct):
    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: dict[str, int]


class Reply(Struct):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[dict[str, Any]]
    stop_reason: str | None
    stop_sequence: str | None
    usage: Usage


class StreamEvent(Struct):
    """Its other fields depend on its type, as in Anthropic's API."""

    type: str


class TokenCount(Struct):
    input_tokens: int


class Problem(Struct):
    type: str
    message: str


class Error(Struct):
    type: Literal["error"]
    error: Problem
