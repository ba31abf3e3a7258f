"""The fields that a call may set, over HTTP and in `LLM` alike."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from hookspecs import Count
from hookspecs.generate import Integer, SessionId

# What the API process tells the pooler, in a request's `extensions`.
PROMPT_TOKENS, RAW = "pooling_prompt_tokens", "pooling_raw"


class Settings(Struct, frozen=True, kw_only=True):
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    use_activation: bool = True
    """If not, a final normalization or a score's activation is left out."""
    prompt_name: str | None = None
    add_special_tokens: bool = True
    priority: Integer = 0
    cache_salt: Annotated[str, Meta(max_length=4096)] | None = None
    session_id: SessionId | None = None
    session_final: bool = False
    truncation_side: Literal["left", "right"] | None = None


class EmbedSettings(Settings, frozen=True, kw_only=True):
    dimensions: Count | None = None
    normalize: bool | None = None
    """Whether the vector has length 1, whatever the model says."""
