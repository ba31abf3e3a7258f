"""The tokenizer, as the API process sends it to the engine at start-up."""

from msgspec import Struct


class Vocabulary(Struct, frozen=True, array_like=True):
    tokenizer_json: str
    size: int
    """One more than the tokenizer's highest id. The model's vocabulary may be padded beyond it."""
    end_token: int
    added_tokens: list[str]
