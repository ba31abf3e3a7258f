"""Rules that change the logits before a token is sampled, and guesses at the next tokens."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

from hookspecs.generate import GenerateRequest
from hookspecs.scheduling import RequestView

if TYPE_CHECKING:
    from torch import Tensor


class LogitsProcessor(Protocol):
    """Called on the engine's thread. An exception ends only that request, and names the plugin.

    A streamed reply has its status 200 by then, so refuse bad fields in `host_wrap_generate`.
    """

    def wants(self, request: GenerateRequest) -> bool:
        """Once, on arrival. Other requests keep their bits and their speed.

        A client's own fields are in `request.extensions`.
        """

    def apply(self, request: GenerateRequest, tokens: Sequence[int], row: Tensor) -> None:
        """Change `row`, the float32 logits of the token that follows `tokens`, in place.

        `tokens` are the prompt and the reply so far, and `row` is on the worker's device. It comes
        after bias and penalties, and before `min_tokens`, the constraint's mask and temperature.
        Reported logprobs stay the model's own. Use -inf to ban a token, and leave at least one.

        The result must depend on the arguments alone, since a position may be computed twice.
        """


class Drafter(Protocol):
    """Guesses requests' next tokens, for speculative decoding. Called on the engine's thread.

    The host computes a row for each guess, samples each row as it would have alone, and keeps the
    samples up to the first that differs from its guess. So a guess changes only the speed.
    """

    def propose(
        self, requests: Sequence[RequestView], limits: Sequence[int]
    ) -> Sequence[Sequence[int]]:
        """For each request, the tokens that may follow its `token_ids`: none, or up to its limit.

        It is asked before each step that only decodes. The host may verify fewer of them. If it
        raises or the answer is malformed, the step has no drafts, and that is counted in
        `spec_decode_num_failures_total`.
        """


class DraftModel(Protocol):
    """A small model with a KV cache of its own, from `worker.open_model`. Since API 1.1.

    Call it only within `Drafter.propose`. It keeps the latest requests' KV, and reuses a common
    prefix under the same cache salt.
    """

    def catch_up(self, requests: Sequence[RequestView], budget: int) -> list[RequestView]:
        """Prefill at most about `budget` of their tokens. Returns those that `guess` can take now.

        One that is too long for this model or for its cache is never among them.
        """

    def guess(self, requests: Sequence[RequestView]) -> Iterator[list[tuple[int, float]]]:
        """For what `catch_up` just returned, or some of it: up to 31 tokens each, one at a time.

        Each item takes a forward pass, and has every request's next token and its probability. A
        token is sampled with the request's own settings and random numbers.
        """
