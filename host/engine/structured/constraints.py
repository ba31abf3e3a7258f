"""Matches a reply against its grammar, and gives the mask of allowed next tokens."""

from functools import cached_property

from llguidance import LLMatcher, LLTokenizer

from hookspecs import RequestError
from host.engine.structured import compile_check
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


class Grammars:
    """Compiles grammars for one vocabulary. Any thread may call it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def start(self, lark: str) -> Cursor:
        words, fixed = self._vocabulary, lark.replace("\\", "")
        # Fixed text gets its usual tokens, but llguidance would then refuse an added one.
        forcing = not any(token in fixed for token in words.added_tokens)
        grammar = LLMatcher.grammar_from_lark(lark if forcing else lark + NO_FORCING)
        if not compile_check.survives(grammar):
            raise refusal("it is too deep, or takes too much time or memory to compile")
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=compile_check.LIMITS)
        if matcher.is_error():
            raise refusal(matcher.get_error(), lark)
        return Cursor(matcher, _next_mask(matcher, words.end_token), words.end_token)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        words = self._vocabulary
        try:
            return LLTokenizer(words.tokenizer_json, words.size, words.end_token)
        except ValueError as error:
            raise refusal(f"llguidance cannot read this model's tokenizer: {error}") from None
