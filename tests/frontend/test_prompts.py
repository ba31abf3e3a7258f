"""How much of a prompt that cannot fit is tokenized before it is refused."""

import pytest

from hookspecs import RequestError
from host.common.model_source import find_model
from host.frontend.prompts import PIECE, Prompts
from host.frontend.tokenizer import Tokenizer
from host.runtime.validate import Validator
from support import REAL_MODEL


class Counting(Tokenizer):
    characters = 0

    def encode(self, text, add_special_tokens=True):
        self.characters += len(text)
        return super().encode(text, add_special_tokens)


@pytest.fixture(scope="module")
def tokenizer():
    return Counting(find_model(REAL_MODEL))


@pytest.mark.parametrize(
    ("context", "texts"),
    [
        (8192, lambda: [" " * 2**19 + "word " * 2**21]),
        (65536, lambda: [" " * 15_000_000]),
        (8192, lambda: ["word " * 100_000] * 30),
    ],
    ids=["padded", "spaces", "many"],
)
@pytest.mark.parametrize("wrapped", [False, True])
def test_little_is_tokenized_in_vain(tokenizer, context, texts, wrapped):
    prompts, tokenizer.characters = Prompts(tokenizer, Validator(49152, context), wrapped), 0
    with pytest.raises(RequestError, match=f"context length is {context} tokens"):
        prompts.encode(texts())
    assert tokenizer.characters <= 2 * PIECE


def test_a_long_prompt_that_just_fits_is_taken_whole(tokenizer):
    text = " international" * 50_000
    tokens = tokenizer.encode(text)
    assert Prompts(tokenizer, Validator(49152, len(tokens)), False).encode([text]) == [tokens]
