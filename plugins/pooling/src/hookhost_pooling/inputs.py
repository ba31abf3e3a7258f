"""Tokenizes texts and pairs of texts as sentence-transformers does."""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple, TypeVar

from tokenizers.normalizers import Lowercase

from hookhost_pooling.recipe import Recipe
from hookhost_pooling.settings import Settings
from hookspecs import ApiContext, RequestError
from hookspecs.context import Encoding

Input = str | tuple[str, str] | list[int]
Items = TypeVar("Items", str, list[int])

GROUP_CHARACTERS = 2**17
"""Tokenizing needs 150 times a text's size in memory, so this many are taken at once."""
CHARACTERS_A_TOKEN = 16
"""The most that a long text may average. Only padding, such as a run of spaces, has more."""


class Tokens(NamedTuple):
    ids: list[int]
    type_ids: Sequence[int] = ()
    prompt_tokens: int = 0
    """How many of the first tokens the pooling leaves out."""


class TooLong(Exception):
    """Its arguments are the input's size, with the unit, and the tokens that it needs at least."""


def groups(inputs: Sequence[Input]) -> Iterator[list[Input]]:
    group: list[Input] = []
    size = 0
    for one in inputs:
        group.append(one)
        size += sum(map(len, one)) if isinstance(one, tuple) else len(one)
        if size >= GROUP_CHARACTERS:
            yield group
            group, size = [], 0
    yield group


def shares(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each of two texts keeps. The longer is cut first."""
    if first > second:
        second, first = shares(second, first, room)
        return first, second
    first = min(first, room // 2)
    return first, min(second, room - first)


class InputReader:
    """For one call's inputs."""

    def __init__(self, api: ApiContext, recipe: Recipe, settings: Settings, prompt: str) -> None:
        asked, context = settings.truncate_prompt_tokens, api.config.max_model_len or 0
        self._tokenizer, self._template = api.tokenizer, api.chat_template
        self._recipe, self._prompt = recipe, prompt
        self._truncates = asked is not None
        self._limit = context if asked in (None, -1) else min(asked or 0, context)
        self._left = (settings.truncation_side or recipe.tokenizer.truncation_side) == "left"
        self._special = settings.add_special_tokens and not recipe.message
        self._most_characters = max(GROUP_CHARACTERS, CHARACTERS_A_TOKEN * context)

    def encode(self, inputs: Sequence[Input]) -> Iterator[Tokens]:
        """It raises `TooLong` in place of such an input's tokens."""
        texts = [self._prepare(one) for one in inputs if not isinstance(one, list)]
        encodings, skipped = iter(self._tokenizer.encode_batch(texts)), self._prompt_tokens()
        for one in inputs:
            if isinstance(one, list):
                self._require_room(len(one))
                yield Tokens(self._cut(one, self._limit))
                continue
            longest = max(map(len, one)) if isinstance(one, tuple) else len(one)
            if longest > self._most_characters and not self._truncates:
                raise TooLong(f"{longest} characters", self._limit + 1)
            yield self._fit(next(encodings))._replace(prompt_tokens=skipped)

    def _prepare(self, given: str | tuple[str, str]) -> str | tuple[str, str]:
        if isinstance(given, tuple):
            query, document = (self._cut(text, self._most_characters) for text in given)
            return self._lower(self._prompt + query), self._lower(document)
        text = self._cut(given, self._most_characters)
        return self._lower(self._render(text) if self._recipe.message else self._prompt + text)

    def _lower(self, text: str) -> str:
        """The tokenizer finds its added tokens before it normalizes."""
        if not self._recipe.transformer.do_lower_case:
            return text
        added = "|".join(map(re.escape, self._template.added_tokens))
        pieces = re.split(f"({added})", text) if added else [text]
        pieces[::2] = map(Lowercase().normalize_str, pieces[::2])
        return "".join(pieces)

    def _render(self, text: str) -> str:
        assert self._recipe.message
        turns = [("system", self._prompt)] * bool(self._prompt) + [("user", text)]
        flat = self._recipe.message.format == "flat"
        messages = [
            {"role": role, "content": one if flat else [{"type": "text", "text": one}]}
            for role, one in turns
        ]
        if not (rendered := self._template.probe(messages)):
            raise RequestError("the model's chat template refused the input", "prompt")
        return rendered

    def _fit(self, encoding: Encoding) -> Tokens:
        """The tokens that were added to the texts are never cut."""
        owners, ids, types = encoding.sequence_ids, encoding.ids, encoding.type_ids
        typed = self._recipe.tokenizer.gives_token_types and any(types)
        if len(ids) <= self._limit and self._special:
            return Tokens(ids, types if typed else ())
        added, first, second = ([at for at, o in enumerate(owners) if o == n] for n in (None, 0, 1))
        added = added if self._special else []
        if self._recipe.message:
            end = len(first) - self._template_end()
            first, added = first[:end], first[end:]
        self._require_room(len(added) + len(first) + len(second))
        if (room := self._limit - len(added)) < 1:
            problem = f"{self._limit} leaves no room beside the {len(added)} special tokens"
            raise RequestError(f"truncate_prompt_tokens {problem}", "truncate_prompt_tokens")
        ours, theirs = shares(len(first), len(second), room)
        kept = sorted([*added, *self._cut(first, ours), *self._cut(second, theirs)])
        return Tokens([ids[at] for at in kept], [types[at] for at in kept] if typed else ())

    def _template_end(self) -> int:
        """How many tokens the chat template writes after a text."""
        one, other = (self._tokenizer.encode(self._render(text), False)[::-1] for text in "a0")
        return len([*takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))])

    def _prompt_tokens(self) -> int:
        if self._recipe.include_prompt or self._recipe.message or not self._prompt:
            return 0
        [encoding] = self._tokenizer.encode_batch([self._lower(self._prompt)])
        owners = encoding.sequence_ids
        return len(owners) - (owners[-1:] == [None] if self._special else owners.count(None))

    def _require_room(self, length: int) -> None:
        if length > self._limit and not self._truncates:
            raise TooLong(f"{length} tokens", length)

    def _cut(self, items: Items, count: int) -> Items:
        return items[max(len(items) - count, 0) :] if self._left else items[:count]
