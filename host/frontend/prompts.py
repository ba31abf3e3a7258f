"""Tokenizes prompts, and refuses those that cannot fit before they have taken long."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from hookspecs import RequestError
from host.frontend.tokenizer import Tokenizer
from host.runtime.validate import Validator

PIECE = 2**19
"""Characters. Tokenizing needs 150 times a text's size in memory, so more are counted first."""
TOKENS_A_CUT = 32
"""The most that counting a text in pieces adds for each cut."""
CHARACTERS_A_TOKEN = 16
"""The most that a long prompt may average. Only padding, such as a run of spaces, has more."""
MAX_CHARACTERS = 2**22
"""Of a text that is tokenized for its own sake."""
OF_THE_PROMPT = "prompt", "messages", "max_tokens", "min_tokens"


def name_prompt(error: Exception, index: int, count: int) -> None:
    """Make an error that depends on the prompt say which of a batch it is."""
    if count > 1 and isinstance(error, RequestError) and error.field in OF_THE_PROMPT:
        error.args = (f"{error} (prompt {index} of {count}, counting from 0)",)


@contextmanager
def naming_prompt(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        name_prompt(error, index, count)
        raise


class Prompts:
    def __init__(self, tokenizer: Tokenizer, validator: Validator, wrapped: bool) -> None:
        """If generation is `wrapped`, a plugin may still shorten a prompt that is too long."""
        self._tokenizer = tokenizer
        self._validator = validator
        self._context = validator.max_model_len
        self._most_characters = max(2 * PIECE, CHARACTERS_A_TOKEN * self._context)
        self._tolerance = max(PIECE, 8 * self._context) if wrapped else 0

    def to_keep(self, truncate_prompt_tokens: int | None, max_tokens: int | None) -> int | None:
        """-1 keeps as many as leave room for the reply."""
        if truncate_prompt_tokens == 0:
            problem = "truncate_prompt_tokens 0 would keep nothing; -1 keeps as many as fit"
            raise RequestError(problem, "truncate_prompt_tokens")
        if truncate_prompt_tokens == -1:
            return max(self._context - (1 if max_tokens is None else max_tokens), 1)
        return truncate_prompt_tokens

    def encode(
        self,
        prompts: Sequence[str | list[int]],
        add_special_tokens: bool = True,
        keep: int | None = None,
        abandoned: Callable[[], bool] = lambda: False,
    ) -> list[list[int]]:
        """Each prompt's tokens, or only the last `keep` of them."""
        encoded: dict[int, list[int]] = {}
        excess = 0
        # The longest come first, since they are the likeliest to be refused.
        for index, prompt in sorted(enumerate(prompts), key=lambda pair: -len(pair[1])):
            if abandoned():
                raise RequestError("the client has left")
            with naming_prompt(index, len(prompts)):
                tokens = prompt
                if isinstance(tokens, str):
                    tokens = self._encode(tokens, add_special_tokens, keep)
                encoded[index] = tokens = tokens[-keep:] if keep else tokens
                if (
                    len(tokens) > self._context
                    and (excess := excess + len(prompt)) > self._tolerance
                ):
                    raise self._validator.too_long(len(tokens))
        return [encoded[index] for index in range(len(prompts))]

    def tokenize(self, text: str, add_special_tokens: bool, field: str) -> list[int]:
        """It need not fit the context."""
        if len(text) > MAX_CHARACTERS:
            problem = f"the text has {len(text)} characters, and the limit is {MAX_CHARACTERS}"
            raise RequestError(problem, field)
        return self._tokenizer.encode(text, add_special_tokens)

    def encode_prediction(self, text: str) -> list[int]:
        """It is only a hint, so what no reply has room for is dropped."""
        try:
            return self._tokenizer.encode(text[:PIECE], add_special_tokens=False)[: self._context]
        except RequestError:
            raise RequestError("prediction holds half of a surrogate pair", "prediction") from None

    def _encode(self, text: str, add_special_tokens: bool, keep: int | None) -> list[int]:
        if keep:
            text = text[-self._most_characters :]
        elif len(text) > max(PIECE, 8 * self._context):
            self._require_room(text)
        return self._tokenizer.encode(text, add_special_tokens) if text else []

    def _require_room(self, text: str) -> None:
        oversized, least = len(text) > self._most_characters, TOKENS_A_CUT
        for start in range(0, 2 * PIECE if oversized else len(text), PIECE):
            least += len(self._tokenizer.encode(text[start : start + PIECE], False)) - TOKENS_A_CUT
            if least > self._context:
                raise self._validator.too_long(least, exact=False)
        if oversized:
            problem = f"the prompt has {len(text)} characters, of at most {self._most_characters}"
            raise self._validator.exceeded(problem, "prompt")
