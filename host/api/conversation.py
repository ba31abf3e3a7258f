"""A chat's messages and tools, and the prompt that they make."""

from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from hookspecs import StructuredOutputs
from host.api.frontend import Frontend
from host.api.markup import Markup
from host.api.shape import ReplyShape
from host.api.template import ChatTemplate, Turn
from host.api.tools import Mode, NamedTool, Tools, callable_functions

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class TextPart(Struct, frozen=True):
    type: Literal["text"]
    text: str


class FunctionCall(Struct, frozen=True):
    name: str
    arguments: str | dict[str, Any]


class ToolCall(Struct, frozen=True):
    function: FunctionCall
    id: str = ""
    type: Literal["function"] = "function"


class Message(Struct, frozen=True, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None

    def __post_init__(self) -> None:
        if self.content is None and self.role != "assistant":
            raise ValueError("content is required")

    def for_template(self) -> Turn:
        turn: Turn = msgspec.to_builtins(self)
        content = self.content or ""
        turn["content"] = (
            content if isinstance(content, str) else "\n".join(p.text for p in content)
        )
        turn["role"] = "system" if self.role == "developer" else self.role
        if reasoning := self.reasoning or self.reasoning_content:
            turn["reasoning"] = turn["reasoning_content"] = reasoning
        if not self.tool_calls:
            turn.pop("tool_calls", None)
        for call in turn.get("tool_calls", ()):  # Templates expect arguments as an object.
            if isinstance(text := call["function"]["arguments"], str):
                with suppress(msgspec.DecodeError, RecursionError):
                    call["function"]["arguments"] = msgspec.json.decode(text or "{}")
        return turn


class Prompt(NamedTuple):
    token_ids: list[int]
    markup: Markup
    constraint: StructuredOutputs | None


class Chat(Struct, frozen=True, kw_only=True):
    """The fields that make a chat's prompt."""

    messages: Annotated[list[Message], Meta(min_length=1)]
    tools: Tools = []
    tool_choice: Mode | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False

    def render(self, template: ChatTemplate) -> str:
        return template.render(
            [message.for_template() for message in self.messages],
            [] if self.tool_choice == "none" else msgspec.to_builtins(self.tools),
            template.effort_variables(self.reasoning_effort) | self.chat_template_kwargs,
            self.add_generation_prompt,
            self.continue_final_message,
        )

    def prompt(self, frontend: Frontend, content: StructuredOutputs | None) -> Prompt:
        """`content` constrains what is neither reasoning nor a call."""
        template = frontend.template
        functions = callable_functions(self.tools, self.tool_choice)
        text = self.render(template)
        thought = template.thought_after(text)
        if thought and thought.start and self.continue_final_message:
            thought = None
        forced = self.tool_choice not in ("auto", "none")
        # A model that has only been told how to call, and is made to, would never stop.
        stops = self.tool_choice == "required" and template.knows_tools if forced else True
        several = self.parallel_tool_calls and stops
        shape = ReplyShape(
            frontend.tokenizer.added_ids, thought, content, functions, forced, several
        )
        tokens = frontend.encode_prompt(text, self.add_special_tokens)
        return Prompt(tokens, shape.markup(), shape.constraint())
