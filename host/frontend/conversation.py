"""A chat's messages and tools, and the prompt that they make."""

from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from hookspecs import RequestError, StructuredOutputs
from host.frontend.frontend import Frontend
from host.frontend.reply_grammar import ReplyGrammar
from host.frontend.reply_parser import Markup
from host.frontend.template import ChatTemplate, Turn
from host.frontend.tools import Mode, NamedTool, Tools, callable_functions

MAX_MESSAGES = 2**15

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


def _as_object(arguments: str | dict[str, Any]) -> dict[str, Any]:
    """Templates expect one, even of a call that was cut short."""
    if isinstance(arguments, dict):
        return arguments
    try:
        return msgspec.json.decode(arguments or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return {"unparsed": arguments}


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
        for call in turn.get("tool_calls", ()):
            call["function"]["arguments"] = _as_object(call["function"]["arguments"])
        return turn


class Prompt(NamedTuple):
    token_ids: list[int]
    markup: Markup
    constraint: StructuredOutputs | None


class Chat(Struct, frozen=True, kw_only=True):
    """The fields that make a chat's prompt."""

    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: Tools = []
    tool_choice: Mode | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False

    def render(self, template: ChatTemplate) -> str:
        variables = template.effort_variables(self.reasoning_effort)
        for name, value in self.chat_template_kwargs.items():
            if variables.setdefault(name, value) != value:
                problem = f"chat_template_kwargs sets {name} against the reasoning effort"
                raise RequestError(problem, "chat_template_kwargs")
        return template.render(
            [message.for_template() for message in self.messages],
            [] if self.tool_choice == "none" else msgspec.to_builtins(self.tools),
            variables,
            self.add_generation_prompt,
            self.continue_final_message,
        )

    def prompt(
        self, frontend: Frontend, content: StructuredOutputs | None, keep: int | None = None
    ) -> Prompt:
        """`content` constrains what is neither reasoning nor a call. `keep` truncates it."""
        template = frontend.template
        functions = callable_functions(self.tools, self.tool_choice)
        text = self.render(template)
        begun = self.messages[-1].for_template()["content"] if self.continue_final_message else ""
        thought = template.thought_after(text, begun)
        forced = self.tool_choice not in ("auto", "none")
        several = self.parallel_tool_calls and not isinstance(self.tool_choice, NamedTool)
        if forced and not template.knows_tools:  # Such a model would go on calling for ever.
            several = False
        grammar = ReplyGrammar(
            frontend.tokenizer.added_ids, thought, content, functions, forced, several
        )
        [tokens] = frontend.prompts.encode([text], self.add_special_tokens, keep)
        # A constraint counts a leading space as part of the text.
        new = self.add_generation_prompt and not (self.continue_final_message or content)
        return Prompt(tokens, replace(grammar.markup(), begins_text=new), grammar.constraint())
