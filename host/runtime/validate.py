"""Validates a request against the model. What passes here cannot harm the engine."""

from collections.abc import Iterable, Set
from dataclasses import dataclass

import msgspec

from hookspecs import ContextLengthError, GenerateRequest, RequestError
from host.engine.media import find_runs
from host.runtime.messages import Ready

CANNOT_GENERATE = (
    "this model gives embeddings or scores, and cannot generate text; use /v1/embeddings or "
    "/v1/rerank, or run another server with a language model, as `host serve` does by default"
)
NO_MEDIA = "this model takes only text; images need one with a vision tower, and a plugin for it"


@dataclass(frozen=True)
class Validator:
    vocab_size: int
    max_model_len: int
    eos_ids: Set[int] = frozenset()
    unknown_ids: Set[int] = frozenset()
    """Those that the tokenizer lacks, which are never sampled."""
    poolers: Set[str] = frozenset()
    generates: bool = True
    takes_media: bool = False
    token_budget: int = 0

    @classmethod
    def of(
        cls, ready: Ready, eos_ids: Set[int] = frozenset(), unknown_ids: Set[int] = frozenset()
    ) -> "Validator":
        length = ready.config.max_model_len or 0
        tasks = ready.poolers, ready.generates, ready.takes_media
        budget = ready.config.max_num_batched_tokens
        return cls(ready.vocab_size, length, eos_ids, unknown_ids, *tasks, budget)

    def validate(self, request: GenerateRequest) -> GenerateRequest:
        """The request as the engine needs it: with `max_tokens`, and all of its stop tokens.

        The API process calls it for each client. The engine calls it again on what it receives,
        where a failure is a bug. Both have checked the fields' types by then.
        """
        sampling = request.sampling
        self._require_task(request)
        if not request.prompt_token_ids:
            raise RequestError("the prompt is empty", "prompt")
        self.require_tokens("prompt", request.prompt_token_ids)
        if request.media:
            self._require_media(request)
        self.require_tokens("logit_bias", sampling.logit_bias)
        self.require_tokens("stop_token_ids", sampling.stop_token_ids)
        self.require_tokens("allowed_token_ids", sampling.allowed_token_ids or ())
        self.require_tokens("bad_words_ids", map(max, sampling.bad_words_ids or ()))

        asked = 0 if request.pooling else sampling.max_tokens
        max_tokens = self._max_tokens(len(request.prompt_token_ids), asked)
        if sampling.min_tokens > max_tokens:
            problem = f"min_tokens {sampling.min_tokens} exceeds max_tokens {max_tokens}"
            raise RequestError(problem, "min_tokens")
        eos = [] if sampling.ignore_eos else [id for id in self.eos_ids if id < self.vocab_size]
        stop_ids = sorted({*sampling.stop_token_ids, *eos})
        if sampling.min_tokens and len({*stop_ids, *self.unknown_ids}) == self.vocab_size:
            raise RequestError(
                "every token is a stop token, so min_tokens cannot be met", "min_tokens"
            )
        sampling = msgspec.structs.replace(sampling, max_tokens=max_tokens, stop_token_ids=stop_ids)
        return msgspec.structs.replace(request, sampling=sampling)

    def require_tokens(self, field: str, token_ids: Iterable[int]) -> None:
        if (largest := max(token_ids, default=0)) >= self.vocab_size:
            problem = f"{field}: token {largest} is outside the vocabulary of {self.vocab_size}"
            raise RequestError(problem, field)

    def too_long(self, prompt_length: int, exact: bool = True) -> RequestError:
        length = prompt_length if exact else f"over {prompt_length}"
        problem = f"the prompt has {length} and leaves no room for a reply"
        return self.exceeded(problem, "prompt", prompt_length)

    def exceeded(self, problem: str, field: str, needed: int = 0) -> RequestError:
        limit = self.max_model_len
        return ContextLengthError(problem, field, max(needed, limit + 1), limit)

    def _require_task(self, request: GenerateRequest) -> None:
        if request.pooling and request.pooling not in self.poolers:
            raise RequestError(f"no plugin {request.pooling!r} has a pooler here", "pooling")
        needs_logits = not request.pooling or request.sampling.prompt_logprobs is not None
        if needs_logits and not self.generates:
            raise RequestError(CANNOT_GENERATE, "model")
        if len(request.token_type_ids) not in (0, len(request.prompt_token_ids)):
            raise RequestError("token_type_ids needs one for each token", "token_type_ids")

    def _require_media(self, request: GenerateRequest) -> None:
        if not self.takes_media:
            raise RequestError(NO_MEDIA, "prompt")
        for item, _ in zip(request.media, find_runs(request), strict=True):
            self.require_tokens("prompt", [item.stand_in or 0])
            if item.length % (item.columns or 1):
                raise RequestError("a media item's columns do not divide its length", "prompt")
            if not item.causal and item.length > self.token_budget:
                raise RequestError(
                    f"an image's {item.length} tokens must be computed in one step, but the "
                    f"server's --max-num-batched-tokens is {self.token_budget}",
                    "prompt",
                )

    def _max_tokens(self, prompt_length: int, asked: int | None) -> int:
        room = self.max_model_len - prompt_length
        if room < (0 if asked == 0 else 1):
            raise self.too_long(prompt_length)
        if asked is not None and asked > room:
            problem = f"the prompt has {prompt_length} and max_tokens is {asked}"
            raise self.exceeded(problem, "max_tokens", prompt_length + asked)
        return room if asked is None else asked
