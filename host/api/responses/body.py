"""The body of `POST /v1/responses`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from hookspecs import RequestError, StructuredOutputs
from hookspecs.generate import Length
from host.api.responses.items import Item, MessageItem, to_messages
from host.common.validation import convert
from host.frontend.bodies import AnyObject, AnyText, GenerationBody, NamedSchema
from host.frontend.conversation import Chat, Effort, Message
from host.frontend.tools import MAX_TOOLS, Function, Mode, Named, NamedTool, Tool

NO_PLACE = {
    # A response has one output and no logprobs. These are the values that ask for no more.
    "n": 1,
    "logprobs": None,
    "prompt_logprobs": None,
    "return_token_ids": False,
}


class FunctionTool(Function, frozen=True, kw_only=True):
    type: Literal["function"]


class FunctionChoice(Struct, frozen=True):
    type: Literal["function"]
    name: str


class BySchema(NamedSchema, frozen=True, tag="json_schema"):
    def constraint(self) -> StructuredOutputs | None:
        return StructuredOutputs(json=self.schema)


class TextOptions(Struct, frozen=True, forbid_unknown_fields=True):
    format: AnyText | AnyObject | BySchema | None = AnyText()
    verbosity: Literal["medium"] | None = None


class Reasoning(Struct, frozen=True, forbid_unknown_fields=True):
    effort: Effort | None = None
    summary: Literal["auto"] | None = None


class Input(Struct):
    """A message may leave its type out, so a body's items are read in a second step."""

    input: str | list[Item]


class ResponseBody(GenerationBody, frozen=True, kw_only=True):
    input: str | list[dict[str, Any]]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: dict[str, str] = {}  # noqa: RUF012
    max_output_tokens: Length | None = None
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    tools: Annotated[list[FunctionTool], Meta(max_length=MAX_TOOLS)] = []  # noqa: RUF012
    tool_choice: Mode | FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    prompt: None = None

    def limits(self) -> dict[str, int | None]:
        return {"max_output_tokens": self.max_output_tokens, **super().limits()}

    def formats(self) -> dict[str, StructuredOutputs | None]:
        return {"text": (self.text.format or AnyText()).constraint(), **super().formats()}

    def sent_as(self, field: str | None) -> str | None:
        return "reasoning" if field == "reasoning_effort" else super().sent_as(field)

    def refuse_what_has_no_place(self) -> None:
        for name, idle in NO_PLACE.items():
            if getattr(self, name) != idle:
                raise RequestError(f"{name} is not supported on this route", name)

    def items(self) -> list[Item]:
        given = self.input
        typed = given if isinstance(given, str) else [{"type": "message"} | item for item in given]
        items = convert({"input": typed}, Input).input
        return [MessageItem("user", items)] if isinstance(items, str) else items

    def chat(self, items: list[Item]) -> Chat:
        messages = to_messages(items)
        if not messages:
            raise RequestError("input is empty", "input")
        if self.instructions:
            messages.insert(0, Message("system", self.instructions))
        choice = self.tool_choice
        return Chat(
            messages=messages,
            tools=[
                Tool("function", Function(t.name, t.description, t.parameters, t.strict))
                for t in self.tools
            ],
            tool_choice=choice
            if isinstance(choice, str)
            else NamedTool("function", Named(choice.name)),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            chat_template_kwargs=self.chat_template_kwargs,
        )
