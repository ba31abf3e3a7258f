"""The body of `POST /v1/responses`, and the chat request that it amounts to."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict

from hookhost_openai_responses.items import Item, ItemReference, Message, MessageItem, to_messages
from hookhost_openai_responses.tools import Tool, Toolbox
from hookspecs import RequestError, SamplingParams
from hookspecs.generate import Integer, Length, SessionId
from hookspecs.validation import convert, log_hint

PLAIN = {"type": "text"}
CHAT_ONLY: Mapping[str, Sequence[object]] = {
    # The chat route's fields that this one lacks, each with the values that have no effect.
    "add_generation_prompt": [True],
    "add_special_tokens": [False],
    "continue_final_message": [False],
    "logprobs": [],
    "messages": [],
    "reasoning_effort": [],
}


class FunctionChoice(Struct, frozen=True, omit_defaults=True, tag="function"):
    name: str
    namespace: str | None = None


class CustomChoice(FunctionChoice, frozen=True, tag="custom"):
    pass


class AnyText(Struct, frozen=True, tag="text", forbid_unknown_fields=True):
    pass


class AnyObject(
    Struct, frozen=True, tag="json_object", omit_defaults=True, forbid_unknown_fields=True
):
    schema: dict[str, Any] | None = None


class BySchema(Struct, frozen=True, tag="json_schema", omit_defaults=True):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class TextOptions(Struct, frozen=True, forbid_unknown_fields=True):
    format: AnyText | AnyObject | BySchema | None = AnyText()
    verbosity: Literal["low", "medium", "high"] | None = None

    def response_format(self) -> dict[str, Any] | None:
        match self.format:
            case AnyObject(schema):
                return {"type": "json_object", "schema": schema}
            case BySchema(schema):
                return {"type": "json_schema", "json_schema": {"schema": schema}}
        return None


class Reasoning(Struct, frozen=True, forbid_unknown_fields=True):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: str | None = None


class Input(Struct):
    """Messages and references may leave their type out, so items are read in a second step."""

    input: str | list[Item | ItemReference]


class PassedOn(SamplingParams, frozen=True, kw_only=True):
    """For the OpenAPI schema: the fields that `api.chat` takes unchanged."""

    model: str | None = None
    max_completion_tokens: Length | None = None
    stream_options: dict[str, bool | None] | None = None
    response_format: dict[str, Any] | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    priority: Integer = 0
    cache_salt: str | None = None
    session_id: SessionId | None = None
    session_final: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    truncate_prompt_tokens: int | None = None


Includable = Literal[
    # Reasoning is returned as it is, and hosted tools never run.
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "message.input_image.image_url",
    "reasoning.encrypted_content",
    "web_search_call.action.sources",
    "web_search_call.results",
]


class ResponseBody(Struct, frozen=True, kw_only=True):
    """The fields that the chat route lacks or spells differently. The others pass unchanged."""

    input: str | list[dict[str, Any]]
    instructions: str | None = None
    previous_response_id: str | None = None
    stream: bool = False
    store: bool = True
    metadata: dict[str, str] = {}
    max_output_tokens: Length | None = None
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    tools: list[Tool] = []
    tool_choice: Literal["auto", "required", "none"] | FunctionChoice | CustomChoice = "auto"
    parallel_tool_calls: bool = True
    include: list[Includable] = []
    prompt: None = None

    def log_hints(self) -> None:
        reasoning = asdict(self.reasoning) | {"effort": None}
        given = {f"reasoning.{name}": value for name, value in reasoning.items()}
        given |= {"text.verbosity": self.text.verbosity}
        given |= {"include": self.include, "metadata": self.metadata}
        for name in filter(given.get, given):
            log_hint(name)

    def items(self, stored: Callable[[str], Item]) -> list[Item]:
        given = self.input
        typed = given if isinstance(given, str) else [_with_type(item) for item in given]
        items = convert({"input": typed}, Input).input
        if isinstance(items, str):
            return [MessageItem("user", items)]
        return [stored(one.id) if isinstance(one, ItemReference) else one for one in items]

    def messages(self, items: list[Item], toolbox: Toolbox) -> list[Message]:
        earlier = len(items) - (1 if isinstance(self.input, str) else len(self.input))
        if not (messages := to_messages(items, toolbox, earlier)):
            raise RequestError("input is empty", "input")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return [*system, *messages]

    def chat_fields(self, rest: Mapping[str, Any], toolbox: Toolbox) -> dict[str, Any]:
        if self.text.response_format() and rest.get("response_format", PLAIN) != PLAIN:
            raise RequestError("text and response_format cannot be combined", "text")
        choice: object = self.tool_choice
        if isinstance(choice, FunctionChoice):
            name = toolbox.function_name(choice.namespace, choice.name)
            choice = {"type": "function", "function": {"name": name}}
        own = {"tool_choice": choice, "parallel_tool_calls": self.parallel_tool_calls}
        return {**rest, **own} | {name: value for name, (_, value) in self._renamed().items()}

    @contextmanager
    def naming_fields(self) -> Iterator[None]:
        """Makes a refusal name the field that the client sent, and not the chat route's."""
        try:
            yield
        except RequestError as error:
            message = re.sub(r"^tools\[\d+\]\.function\b", "tools", str(error))  # Places differ.
            if error.field == "messages":
                error.field = "input"
            elif error.field in (renamed := self._renamed()):
                theirs, error.field = error.field, renamed[error.field][0]
                message = re.sub(rf"^{theirs}\b", error.field, message)
            error.args = (message,)
            raise

    def _renamed(self) -> dict[str, tuple[str, object]]:
        """By the chat route's name: this route's name, and the value, of those that are set."""
        fields: dict[str, tuple[str, object]] = {
            "max_completion_tokens": ("max_output_tokens", self.max_output_tokens),
            "reasoning_effort": ("reasoning", self.reasoning.effort),
            "response_format": ("text", self.text.response_format()),
        }
        return {name: field for name, field in fields.items() if field[1] is not None}


def _with_type(item: dict[str, Any]) -> dict[str, Any]:
    is_reference = "id" in item and "role" not in item
    return item | {"type": item.get("type") or ("item_reference" if is_reference else "message")}


def split_body(given: Mapping[str, Any]) -> tuple[ResponseBody, dict[str, Any]]:
    rest = {name: one for name, one in given.items() if name not in ResponseBody.__struct_fields__}
    for name in CHAT_ONLY:
        if name in rest and rest[name] not in CHAT_ONLY[name]:
            raise RequestError(f"{name} is not supported on this route", name)
    return convert(given, ResponseBody), rest
