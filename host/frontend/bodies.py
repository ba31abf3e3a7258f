"""The request fields that all generating routes share."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

from msgspec import Meta, Struct

from hookspecs import GenerateRequest, RequestError, SamplingParams, StructuredOutputs
from hookspecs.generate import Integer, Length, SessionId
from hookspecs.validation import convert
from host.frontend.frontend import Frontend

GUIDED = "guided_json", "guided_regex", "guided_choice", "guided_grammar"

Truncation = Annotated[int, Meta(ge=-1, lt=2**31)]


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class AnyText(Struct, frozen=True, tag="text", forbid_unknown_fields=True):
    def constraint(self) -> StructuredOutputs | None:
        return None


class AnyObject(
    Struct, frozen=True, tag="json_object", omit_defaults=True, forbid_unknown_fields=True
):
    schema: dict[str, Any] | None = None
    """As llama.cpp takes it."""

    def constraint(self) -> StructuredOutputs | None:
        return StructuredOutputs(json=self.schema, json_object=self.schema is None)


class NamedSchema(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """It is enforced whether or not it is strict."""

    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class BySchema(Struct, frozen=True, tag="json_schema"):
    json_schema: NamedSchema

    def constraint(self) -> StructuredOutputs | None:
        return StructuredOutputs(json=self.json_schema.schema)


class GenerationBody(SamplingParams, frozen=True, kw_only=True, forbid_unknown_fields=False):
    model: str | None = None
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    response_format: AnyText | AnyObject | BySchema = AnyText()
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    priority: Integer = 0
    cache_salt: str | None = None
    session_id: SessionId | None = None
    session_final: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    truncate_prompt_tokens: Truncation | None = None

    def limits(self) -> dict[str, int | None]:
        """The fields that can limit the reply's length. The first that is set counts."""
        return {"max_completion_tokens": self.max_completion_tokens, "max_tokens": self.max_tokens}

    @property
    def limit(self) -> int | None:
        return next((value for value in self.limits().values() if value is not None), None)

    def kept_tokens(self, frontend: Frontend) -> int | None:
        return frontend.prompts.to_keep(self.truncate_prompt_tokens, self.limit)

    def formats(self) -> dict[str, StructuredOutputs | None]:
        """The fields that can constrain the reply."""
        return {
            "response_format": self.response_format.constraint(),
            "structured_outputs": self.structured_outputs,
        } | {name: _guided(name, getattr(self, name)) for name in GUIDED}

    def constraint(self) -> StructuredOutputs | None:
        given = {name: one for name, one in self.formats().items() if one}
        if len(given) > 1:
            raise RequestError(f"{' and '.join(given)} cannot be combined", next(iter(given)))
        return next(iter(given.values()), None)

    def to_request(
        self,
        frontend: Frontend,
        request_id: str,
        prompt: Sequence[int],
        extensions: dict[str, Any],
        usual_limit: int | None = None,
        **changes: Any,
    ) -> GenerateRequest:
        fields = {name: getattr(self, name) for name in SamplingParams.__struct_fields__}
        if (limit := self.limit) is None:
            room = frontend.validator.max_model_len - len(prompt)
            limit = frontend.defaults.limit(usual_limit, room, self.min_tokens)
        fields["max_tokens"] = limit
        return GenerateRequest(
            request_id=request_id,
            prompt_token_ids=prompt,
            sampling=SamplingParams(**fields | changes),
            session_id=self.session_id,
            session_final=self.session_final,
            priority=self.priority,
            cache_salt=self.cache_salt,
            extensions=extensions,
            variant=frontend.variant_of(self.model),
        )

    @contextmanager
    def naming_fields(self, prompt_field: str) -> Iterator[None]:
        """Make a `RequestError` name the field as the client wrote it."""
        try:
            yield
        except RequestError as error:
            is_prompt = error.field in ("prompt", "messages")
            error.field = prompt_field if is_prompt else self._sent_as(error.field)
            raise

    def _sent_as(self, field: str | None) -> str | None:
        if field == "max_tokens":
            return next((name for name, one in self.limits().items() if one is not None), field)
        if field == "structured_outputs":
            return next((name for name, one in self.formats().items() if one), "tools")
        return field


def _guided(name: str, value: object) -> StructuredOutputs | None:
    """vLLM's older names."""
    if value is None:
        return None
    try:
        return convert({name.removeprefix("guided_"): value}, StructuredOutputs)
    except RequestError as error:
        raise RequestError(f"guided_{error}", name) from None


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex
