"""Requests and their outputs, in tokens, as the engine and generate wrappers see them."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

MAX_LOGPROBS = 20

TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
Length = Annotated[int, Meta(ge=0, lt=2**31)]
Integer = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
NumLogprobs = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
MAX_SESSION_ID = 256
SessionId = Annotated[str, Meta(max_length=MAX_SESSION_ID)]
StopString = Annotated[str, Meta(max_length=1024)]
MAX_BAD_TOKENS = 64
BadWord = Annotated[str, Meta(min_length=1, max_length=128)]
BadIds = Annotated[Sequence[TokenId], Meta(min_length=1, max_length=MAX_BAD_TOKENS)]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]
FinishReason = Literal["stop", "length", "abort"]


class StructuredOutputs(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a reply's text must be. Exactly one field is set."""

    json: Mapping[str, Any] | str | None = None
    """A JSON Schema, or its text."""
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[Sequence[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    """In llguidance's Lark, or in GBNF."""

    def __post_init__(self) -> None:
        given = self.json, self.json_object or None, self.regex, self.choice, self.grammar
        if sum(value is not None for value in given) != 1:
            raise ValueError("set exactly one of json, json_object, regex, choice and grammar")


class SamplingParams(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How to continue a prompt.

    Bias, penalties and the constraint apply first, then temperature, min-p, top-k and top-p.
    Logprobs are the model's own, from before all of these, unless `logprobs_mode` says otherwise.
    """

    n: Annotated[int, Meta(ge=1, le=128)] = 1
    """Choices to make. Each is a `GenerateRequest` of its own, where `n` is 1."""
    max_tokens: Length | None = 16
    """None runs to the end of the context; 0 only reads the prompt."""
    min_tokens: Length = 0
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] = 0
    """0 and -1 keep every token."""
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] = 1.0
    logit_bias: Mapping[TokenId, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: Integer | None = None
    """Choice i draws with `seed + i`."""
    stop: StopString | Annotated[Sequence[StopString], Meta(max_length=256)] = ()
    stop_token_ids: Sequence[TokenId] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: NumLogprobs | None = None
    """Report each new token's logprob, and this many of the likeliest tokens."""
    prompt_logprobs: NumLogprobs | None = None
    """The same for the prompt's tokens."""
    structured_outputs: StructuredOutputs | None = None
    """The reply ends once it is complete, and a stop token cannot end it before."""
    logprobs_mode: LogprobsMode | None = None
    """None follows the server's option. Processed ones are of the distribution sampled."""
    allowed_token_ids: Annotated[Sequence[TokenId], Meta(min_length=1)] | None = None
    """Only these are sampled."""
    bad_words: Annotated[Sequence[BadWord], Meta(max_length=1024)] | None = None
    """The host adds each one's tokens to `bad_words_ids`, with and without a leading space."""
    bad_words_ids: Annotated[Sequence[BadIds], Meta(max_length=2**14)] | None = None
    """Runs of tokens that the reply must not hold. The token that would complete one is banned."""
    include_stop_str_in_output: bool = False


class Media(Struct, frozen=True, kw_only=True):
    """An image, or a tile of one, whose embeddings replace a run of tokens. Since API 1.1."""

    data: bytes
    """For the `MediaEncoder`."""
    placeholder: TokenId
    length: Annotated[int, Meta(ge=1, lt=2**31)]
    """How many placeholders the run has."""
    causal: bool = True
    """If not, the run's tokens all see each other, so no step ends within it."""
    columns: Length = 0
    """For multi-axis positions: the run is the rows of a grid that is this wide."""
    stand_in: TokenId | None = None
    """The token that the network gets for a placeholder, if not the placeholder itself."""


class GenerateRequest(Struct, frozen=True, kw_only=True):
    """One sequence to generate. Change it with `msgspec.structs.replace`."""

    request_id: str
    call_id: str = ""
    """Shared by the requests that one HTTP call's prompts and `n` make."""
    prompt_token_ids: Sequence[TokenId]
    sampling: SamplingParams
    session_id: SessionId | None = None
    """The client's own text: escape it in logs, and never make it a metric's label."""
    session_final: bool = False
    """Whether the session ends with this request."""
    priority: Integer = 0
    """Lower is more urgent."""
    cache_salt: str | None = None
    """Requests share cached prefixes only if their salts are equal."""
    extensions: Mapping[str, Any] = {}
    """The body's fields that the host does not know, for plugins to read."""
    prediction_token_ids: Sequence[TokenId] = ()
    """What the client expects the reply to be, for a drafter. Since API 1.1."""
    variant: str | None = None
    """The name of one of the model's variants, which a route takes from `model`. Since API 1.1."""
    pooling: str | None = None
    """The plugin whose pooler reads the prompt. No token is then generated. Since API 1.1."""
    token_type_ids: Sequence[Annotated[int, Meta(ge=0, le=1)]] = ()
    """For an encoder: which text of a pair each token belongs to. Since API 1.1."""
    media: Sequence[Media] = ()
    """They take the prompt's placeholders in order, and must take all of them. Since API 1.1."""


class TokenLogprobs(Struct, frozen=True, array_like=True):
    """The logprobs at one position."""

    logprob: float
    """Of the actual token at that position."""
    rank: int
    """1 for the most likely token."""
    top: Sequence[tuple[int, float]] = ()
    """The likeliest tokens as (id, logprob), best first."""


class GenerateOutput(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What is new since the request's previous output."""

    token_ids: Sequence[int]
    finish_reason: FinishReason | None = None
    """Set on the last output. A stop token is among `token_ids`, but is left out of the text."""
    logprobs: Sequence[TokenLogprobs] | None = None
    """One for each of `token_ids`, if asked for."""
    prompt_logprobs: Sequence[TokenLogprobs] | None = None
    """In the first output, if asked for: one for each prompt token but the first."""
    cached_tokens: int = 0
    """In the first output: how many of the prompt's tokens did not have to be computed."""
    extensions: Mapping[str, Any] = {}
    """Further fields for the top level of the reply, or of this chunk of a stream."""
    pooled: Sequence[float] | None = None
    """The vector of a request that has `pooling`, in its only output. Since API 1.1."""


Generate = Callable[[GenerateRequest], AsyncIterator[GenerateOutput]]
"""Streams a request's outputs. Closing or cancelling the stream aborts the request."""
