"""Turns `bad_words` into the runs of tokens that the engine bans."""

import asyncio
from collections.abc import Sequence
from functools import lru_cache

from msgspec.structs import replace

from hookspecs import GenerateRequest, RequestError
from hookspecs.generate import MAX_BAD_TOKENS
from host.frontend.tokenizer import Tokenizer


class BadWords:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._encoded = lru_cache(8)(self._encode)  # Each choice of a call has the same words.
        self._turn = asyncio.Lock()

    async def resolve(self, request: GenerateRequest) -> GenerateRequest:
        sampling = request.sampling
        if sampling.bad_words is None:
            return request
        ids = list(sampling.bad_words_ids or ())
        if sampling.bad_words:
            async with self._turn:
                ids += await asyncio.to_thread(self._encoded, tuple(sampling.bad_words))
        words = sampling.bad_words or None
        return replace(
            request, sampling=replace(sampling, bad_words=words, bad_words_ids=ids or None)
        )

    def _encode(self, words: Sequence[str]) -> list[list[int]]:
        """A word has other tokens in the middle of a text than at its start."""
        spellings = {space + (word.lstrip(" ") or word) for word in words for space in ("", " ")}
        try:
            runs = [
                self._tokenizer.encode(one, add_special_tokens=False) for one in sorted(spellings)
            ]
        except RequestError:
            raise RequestError("bad_words holds half of a surrogate pair", "bad_words") from None
        if max(map(len, runs)) > MAX_BAD_TOKENS:
            raise RequestError(f"a bad word has more than {MAX_BAD_TOKENS} tokens", "bad_words")
        return [run for run in runs if run]
