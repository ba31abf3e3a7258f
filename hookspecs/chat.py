"""What `api.chat` streams."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from hookspecs.generate import FinishReason, GenerateRequest


class Part(NamedTuple):
    """A piece of a reply. Neighbouring parts of one kind continue each other, except calls."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str
    """For a call, the function's name. Its arguments follow, as pieces of a JSON object."""


class Usage(Struct, frozen=True, kw_only=True):
    prompt_tokens: int
    cached_tokens: int = 0
    """Of the prompt's tokens, those that did not have to be computed."""
    output_tokens: int = 0
    reasoning_tokens: int = 0
    """Of the output's tokens, those that were reasoning."""
    accepted_prediction_tokens: int = 0
    """Of the tokens of the request's `prediction`, those that the reply holds."""
    rejected_prediction_tokens: int = 0


class ChatOutput(Struct, frozen=True, kw_only=True):
    """What is new since the previous output. The first says only that the request was accepted."""

    request: GenerateRequest
    """As the wrappers left it. Its `call_id` is unique, and can serve as the reply's id."""
    usage: Usage
    """The totals so far."""
    parts: Sequence[Part] = ()
    finish_reason: FinishReason | None = None
    """Set on the last output."""
    stop_reason: str | int | None = None
    """The stop string or the caller's stop token, if one ended the reply."""
    extensions: Mapping[str, Any] = {}
    """Fields that plugins add to the top level of the reply."""
