"""Logprobs in the shapes that clients expect."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from hookspecs import TokenLogprobs
from host.frontend.tokenizer import Tokenizer


class Logprob(Struct, frozen=True):
    logprob: float
    rank: int
    decoded_token: str


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer, as_ids: bool = False) -> None:
        self._bytes = tokenizer.token_bytes
        self._spell = "token_id:{}".format if as_ids else tokenizer.token_text

    def for_completion(
        self,
        tokens: Sequence[int],
        logprobs: Sequence[TokenLogprobs | None],
        offsets: Sequence[int],
    ) -> dict[str, Any]:
        return {
            "tokens": [self._spell(token) for token in tokens],
            "token_logprobs": [entry and entry.logprob for entry in logprobs],
            "top_logprobs": [
                entry
                and {self._spell(id): value for id, value in [*entry.top, (token, entry.logprob)]}
                for token, entry in zip(tokens, logprobs, strict=False)
            ],
            "text_offset": offsets,
        }

    def for_chat(self, tokens: Sequence[int], logprobs: Sequence[TokenLogprobs]) -> dict[str, Any]:
        def item(id: int, logprob: float) -> dict[str, Any]:
            return {"token": self._spell(id), "logprob": logprob, "bytes": list(self._bytes(id))}

        content = [
            item(token, entry.logprob) | {"top_logprobs": [item(*pair) for pair in entry.top]}
            for token, entry in zip(tokens, logprobs, strict=False)
        ]
        return {"content": content}

    def by_id(
        self, tokens: Sequence[int], logprobs: Sequence[TokenLogprobs]
    ) -> list[dict[int, Logprob]]:
        """vLLM's shape: for each position, the actual token and the top tokens."""
        return [
            {token: Logprob(entry.logprob, entry.rank, self._spell(token))}
            | {
                id: Logprob(value, rank, self._spell(id))
                for rank, (id, value) in enumerate(entry.top, start=1)
            }
            for token, entry in zip(tokens, logprobs, strict=False)
        ]

    def for_prompt(
        self, prompt: Sequence[int], logprobs: Sequence[TokenLogprobs]
    ) -> list[dict[int, Logprob] | None]:
        return [None, *self.by_id(prompt[1:], logprobs)]
