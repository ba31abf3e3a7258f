"""The tokenizer, as the API process sends it to the engine before the first constraint."""

from msgspec import Struct


class Vocabulary(Struct, frozen=True, tag=True, array_like=True):
    tokenizer_json: str
    size: int
    """It covers the tokens of both the tokenizer and the model."""
    end_token: int
    added_tokens: list[str]
