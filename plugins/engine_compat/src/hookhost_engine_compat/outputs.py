"""vLLM's `RequestOutput`s, as the host's outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from hookspecs import FinishReason, GenerateOutput, GenerateRequest, RequestError, TokenLogprobs

Odds = Mapping[int, Any]
"""One position: from a token to its logprob, or to an object with `logprob` and `rank`."""


class OutputReader:
    """Reads one request's outputs, and gives what is new in each.

    The engine is asked for cumulative outputs, vLLM's default. Had it been asked for deltas, [7]
    and then [7, 8] could be either kind, since vLLM merges deltas that wait. An engine that sends
    deltas all the same is known by its second output, which does not continue the first.
    """

    def __init__(self, request: GenerateRequest) -> None:
        self.finished = False
        self._prompt = request.prompt_token_ids
        self._sampling = request.sampling
        self._tokens: list[int] = []
        self._cumulative: bool | None = None
        self._prompt_odds: Sequence[Odds] | None = None
        self._cached_tokens = 0

    def read(self, result: Any) -> GenerateOutput | None:
        """None while there is nothing to tell."""
        self._prompt_odds = getattr(result, "prompt_logprobs", None) or self._prompt_odds
        self._cached_tokens = getattr(result, "num_cached_tokens", None) or self._cached_tokens
        choice = result.outputs[0] if result.outputs else None
        tokens = choice.token_ids if choice else ()
        reason = getattr(choice, "finish_reason", None)
        self.finished = bool(reason or getattr(result, "finished", False))
        if self._sampling.max_tokens == 0:  # The engine was asked for a token that nobody wants.
            tokens, reason = (), "length" if reason == "stop" else reason
        first, start = not self._tokens, self._known(tokens, reason)
        new = [int(token) for token in tokens[start:]]
        if not (new or self.finished):
            return None
        self._tokens += new

        odds = (getattr(choice, "logprobs", None) or [])[start:]
        transfer = getattr(result, "kv_transfer_params", None)
        return GenerateOutput(
            token_ids=new,
            finish_reason=self._finish_reason(reason) if self.finished else None,
            logprobs=_logprobs("logprobs", new, odds, self._sampling.logprobs),
            prompt_logprobs=self._prompt_logprobs() if first else None,
            cached_tokens=self._cached_tokens if first else 0,
            extensions={} if transfer is None else {"kv_transfer_params": transfer},
        )

    def _known(self, tokens: Sequence[int], reason: str | None) -> int:
        """How many of `tokens` earlier outputs have held."""
        count = len(self._tokens)
        if self._cumulative is None and count and len(tokens):
            # The same tokens again are new ones, unless they only come to say that it is over.
            ends = self.finished and (reason != "length" or count == self._sampling.max_tokens)
            continues = list(tokens[:count]) == self._tokens
            self._cumulative = continues and (len(tokens) > count or ends)
        return count if self._cumulative else 0

    def _finish_reason(self, reason: str | None) -> FinishReason:
        match reason:
            case "stop" | "length" | "abort":
                return reason
            case None:
                return "stop" if len(self._tokens) < (self._sampling.max_tokens or 0) else "length"
        raise RuntimeError(f"it ended the request with the reason {reason!r}")

    def _prompt_logprobs(self) -> list[TokenLogprobs] | None:
        odds = (self._prompt_odds or [])[1:]
        return _logprobs("prompt_logprobs", self._prompt[1:], odds, self._sampling.prompt_logprobs)


def _logprobs(
    field: str, tokens: Sequence[int], odds: Sequence[Odds], top: int | None
) -> list[TokenLogprobs] | None:
    if top is None:
        return None
    if len(odds) < len(tokens):
        raise RequestError(f"this engine does not give {field}", field)
    return [_position(token, entry, top) for token, entry in zip(tokens, odds, strict=False)]


def _position(token: int, odds: Odds, top: int) -> TokenLogprobs:
    values = {id: float(e.logprob if hasattr(e, "logprob") else e) for id, e in odds.items()}
    rank = getattr(odds[token], "rank", None) or 1 + sum(v > values[token] for v in values.values())
    likeliest = sorted(values.items(), key=lambda pair: -pair[1])
    return TokenLogprobs(values[token], rank, likeliest[:top])
