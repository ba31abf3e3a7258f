"""The bodies of requests."""

import uuid
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from fastapi import Request
from msgspec import Meta, Struct

from hookspecs import GenerateRequest, RequestError, SamplingParams
from hookspecs.generate import Integer, Length, NumLogprobs, SessionId, TokenId
from host.api.refusals import BODY
from host.api.sessions import session_fields
from host.api.tokenizer import Tokenizer
from host.validation import convert

T = TypeVar("T", bound=Struct)

UNSUPPORTED: dict[str, Sequence[object]] = {
    # Fields that would change the answer, with the values that ask for nothing.
    "allowed_token_ids": [],
    "audio": [],
    "bad_words": [[]],
    "best_of": [1],
    "chat_template": [],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "guided_choice": [],
    "guided_grammar": [],
    "guided_json": [],
    "guided_regex": [],
    "include_stop_str_in_output": [False],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
    "structured_outputs": [],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "truncate_prompt_tokens": [],
    "use_beam_search": [False],
    "web_search_options": [],
}


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(SamplingParams, frozen=True, kw_only=True, forbid_unknown_fields=False):
    model: str | None = None
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    priority: Integer = 0
    cache_salt: str | None = None
    session_id: SessionId | None = None
    session_final: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def to_request(
        self, request_id: str, prompt: Sequence[int], extensions: dict[str, Any], **changes: Any
    ) -> GenerateRequest:
        fields = {name: getattr(self, name) for name in SamplingParams.__struct_fields__}
        fields["max_tokens"] = self.token_limit
        return GenerateRequest(
            request_id=request_id,
            prompt_token_ids=prompt,
            sampling=SamplingParams(**fields | changes),
            session_id=self.session_id or None,
            session_final=self.session_final,
            priority=self.priority,
            cache_salt=self.cache_salt,
            extensions=extensions,
        )


class CompletionBody(GenerationBody, frozen=True, kw_only=True):
    prompt: str | list[str | TokenId | list[TokenId]]
    echo: bool = False
    add_special_tokens: bool = True


class TextPart(Struct, frozen=True):
    type: Literal["text"]
    text: str


class Message(Struct, frozen=True, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None

    def __post_init__(self) -> None:
        if self.content is None and self.role != "assistant":
            raise ValueError("content is required")

    def for_template(self) -> dict[str, Any]:
        content = self.content or ""
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        role = "system" if self.role == "developer" else self.role
        return {**msgspec.to_builtins(self), "role": role, "content": text}


class Chat(Struct, frozen=True, kw_only=True):
    """The fields that make a chat's prompt."""

    messages: Annotated[list[Message], Meta(min_length=1)]
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False

    def encode(self, tokenizer: Tokenizer) -> list[int]:
        text = tokenizer.render_chat(
            [message.for_template() for message in self.messages],
            self.chat_template_kwargs,
            self.add_generation_prompt,
            self.continue_final_message,
        )
        return tokenizer.encode(text, self.add_special_tokens)


class ChatBody(GenerationBody, frozen=True, kw_only=True):
    """It comes with the fields of `Chat`."""

    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    echo: bool = False


class TokenizeBody(Struct, frozen=True):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Struct, frozen=True):
    tokens: list[TokenId]


def require_model(asked: str, served: str) -> None:
    if asked != served:
        raise RequestError(f"the model {asked!r} is not served here; {served!r} is", "model", 404)


async def read_fields(request: Request, model_name: str) -> dict[str, Any]:
    """A body's fields. A null one counts as left out, and headers may give the session's."""
    data = (await request.body()).removeprefix(b"\xef\xbb\xbf")
    try:
        body = msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"the body is not a JSON object: {error}") from None
    request.scope[BODY] = body
    fields = {name: value for name, value in body.items() if value is not None}
    if isinstance(fields.get("model"), str):
        require_model(fields["model"] or model_name, model_name)
    for name in fields.keys() & UNSUPPORTED.keys():
        if fields[name] not in UNSUPPORTED[name]:
            raise RequestError(f"{name} is not supported", name)
    return fields | session_fields(request.headers, fields.get("session_id"))


def take(fields: dict[str, Any], kind: type[T]) -> T:
    """Move the fields that `kind` has out of `fields`. What is left at the end is for plugins."""
    return convert({n: fields.pop(n) for n in kind.__struct_fields__ if n in fields}, kind)


def new_id(prefix: str) -> str:
    return f"{prefix}-{uuid.uuid4().hex}"
