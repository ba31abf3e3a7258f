"""Matches a reply against its grammar, and gives the mask of allowed next tokens."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import takewhile

from llguidance import LLMatcher, LLTokenizer

from hookspecs import RequestError
from host.engine.structured import trial
from host.engine.structured.grammar import FIELD, refusal
from host.engine.structured.vocabulary import Vocabulary
from host.worker.step import Mask

NO_FORCING = '\n%llguidance {"no_forcing": true}'


def _next_mask(matcher: LLMatcher, end_token: int) -> Mask:
    bits = bytearray(matcher.compute_bitmask())
    if matcher.is_error():
        raise refusal(matcher.get_error().replace("NoExtensionBias", "no text satisfies it"))
    bits[end_token // 8] &= ~(1 << end_token % 8)  # Each request has its own stop tokens.
    return Mask(bytes(bits), matcher.is_accepting())


class Cursor:
    """Implements `Constraint`. It survives preemption, and can be copied until it advances."""

    def __init__(self, start: LLMatcher, mask: Mask, end_token: int) -> None:
        self.mask = mask
        self._start = start
        self._end_token = end_token

    @cached_property
    def _matcher(self) -> LLMatcher:
        return self._start.deep_copy()  # Lazily, so that a waiting request takes no memory.

    def take(self, token: int, is_stop: bool) -> bool:
        if is_stop and self.mask.complete:
            return True
        if is_stop or not self._matcher.validate_tokens([token]):  # The mask allowed no token.
            problem = "the constraint needs a token that is a stop token, or not in the vocabulary"
            raise RequestError(problem, FIELD)
        self._matcher.consume_token(token)
        self.mask = _next_mask(self._matcher, self._end_token)
        return self._matcher.is_stopped()

    def masks_along(self, tokens: Iterable[int]) -> Iterator[Mask]:
        copy = Cursor(self._start, self.mask, self._end_token)
        copy._matcher = self._matcher.deep_copy()  # Rolling back would not undo an error.
        return (copy.mask for _ in takewhile(copy._goes_on, tokens))

    def _goes_on(self, token: int) -> bool:
        return bool(self.mask.bits[token // 8] >> token % 8 & 1) and not self.take(token, False)


class Grammars:
    """Compiles grammars for one vocabulary. Any thread may call it."""

    def __init__(self, vocabulary: Vocabulary, model_size: int = 0) -> None:
        """It holds the GIL for up to seconds, so it belongs in the start-up."""
        self._added_tokens, self._end_token = vocabulary.added_tokens, vocabulary.end_token
        self._tokenizer: LLTokenizer | str
        try:
            size = max(vocabulary.size, model_size)
            self._tokenizer = LLTokenizer(vocabulary.tokenizer_json, size, self._end_token)
        except ValueError as error:
            self._tokenizer = f"llguidance cannot read this model's tokenizer: {error}"

    def start(
        self, lark: str, seconds: float = 10, abandoned: Callable[[], bool] = lambda: False
    ) -> Cursor:
        """It raises `TimeoutError` if the trial takes more than `seconds`."""
        if isinstance(self._tokenizer, str):
            raise refusal(self._tokenizer)
        try:
            lark = trial.run(lark, seconds, abandoned)
        except ValueError as error:
            raise refusal(str(error)) from None
        fixed = lark.replace("\\", "")
        # Fixed text gets its usual tokens, but llguidance would then refuse an added one.
        forcing = not any(token in fixed for token in self._added_tokens)
        grammar = LLMatcher.grammar_from_lark(lark if forcing else lark + NO_FORCING)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=trial.LIMITS)
        if matcher.is_error():
            raise refusal(matcher.get_error(), lark)
        return Cursor(matcher, _next_mask(matcher, self._end_token), self._end_token)
