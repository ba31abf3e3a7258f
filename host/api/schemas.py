"""The shapes of replies, for `/openapi.json`. A test holds real replies to them."""

from typing import Any, Literal

from msgspec import Struct

from host.frontend.logprobs import Logprob


class PromptDetails(Struct):
    cached_tokens: int


class CompletionDetails(Struct):
    reasoning_tokens: int
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class Generated(Struct, kw_only=True):
    id: str
    created: int
    model: str
    usage: Usage | None = None


class Choice(Struct, kw_only=True):
    index: int
    finish_reason: Literal["stop", "length", "abort", "tool_calls"] | None
    stop_reason: str | int | None
    token_ids: list[int] = []
    prompt_token_ids: list[int] = []
    prompt_logprobs: list[dict[int, Logprob] | None] = []


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Choice, kw_only=True):
    text: str
    logprobs: CompletionLogprobs | None


class Completion(Generated, kw_only=True):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class FunctionCall(Struct):
    arguments: str
    name: str = ""


class ToolCall(Struct):
    """In a stream, only a call's first piece has its id and name."""

    function: FunctionCall
    index: int = 0
    id: str = ""
    type: Literal["function"] = "function"


class Message(Struct):
    content: str | None
    role: Literal["assistant"] = "assistant"
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = []


class ChatChoice(Choice, kw_only=True):
    message: Message
    logprobs: ChatLogprobs | None


class ChatCompletion(Generated, kw_only=True):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ChunkChoice(Choice, kw_only=True):
    delta: Message
    logprobs: ChatLogprobs | None


class ChatChunk(Generated, kw_only=True):
    object: Literal["chat.completion.chunk"]
    choices: list[ChunkChoice]


class Model(Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    parent: str | None = None
    """Of a variant: the model that it varies."""


class Models(Struct):
    object: Literal["list"]
    data: list[Model]


class Tokenized(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] = []


class Detokenized(Struct):
    prompt: str


class TokenizerInfo(Struct):
    tokenizer_class: str
    model_max_length: int
    chat_template: str | dict[str, Any] | None
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
