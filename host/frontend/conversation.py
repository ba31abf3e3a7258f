"""A chat's messages and tools, and the prompt that they make."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from hookspecs import ReplySpec, RequestError, StructuredOutputs, Tool
from host.engine.structured.grammar import to_lark
from host.frontend.frontend import Frontend
from host.frontend.markup import Markup
from host.frontend.template import ChatRenderer
from host.frontend.tools import Mode, NamedTool, Tools, callable_functions
from host.frontend.traits import Turn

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
            turn["reasoning"] = reasoning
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

    def render(self, renderer: ChatRenderer) -> str:
        variables = renderer.effort_variables(self.reasoning_effort)
        for name, value in self.chat_template_kwargs.items():
            if variables.setdefault(name, value) != value:
                problem = f"chat_template_kwargs sets {name} against the reasoning effort"
                raise RequestError(problem, "chat_template_kwargs")
        listed = [tool.for_template() for tool in self.tools if tool.function.listed]
        return renderer.render(
            [message.for_template() for message in self.messages],
            [] if self.tool_choice == "none" else listed,
            variables,
            self.add_generation_prompt,
            self.continue_final_message,
        )

    def tokenize(self, frontend: Frontend) -> list[int]:
        text = self.render(frontend.renderer)
        return frontend.prompts.tokenize(text, self.add_special_tokens, "messages")

    def prompt(
        self, frontend: Frontend, content: StructuredOutputs | None, keep: int | None = None
    ) -> Prompt:
        """`content` constrains what is neither reasoning nor a call. `keep` truncates it."""
        functions = callable_functions(self.tools, self.tool_choice)
        text, format = self.render(frontend.renderer), frontend.renderer.format
        begun = self.messages[-1].for_template()["content"] if self.continue_final_message else ""
        forced = self.tool_choice not in ("auto", "none")
        parallel = self.parallel_tool_calls and not isinstance(self.tool_choice, NamedTool)
        spec = ReplySpec(
            prompt=text,
            begun=begun,
            tools=[Tool(one.name, one.schema, one.is_strict) for one in functions],
            forced=forced,
            # A model that has not learnt to call would go on calling for ever.
            parallel=parallel and (format.native or not forced),
            content=to_lark(content) if content else None,
        )
        reply = format.reply(spec)
        [tokens] = frontend.prompts.encode([text], self.add_special_tokens, keep)
        # A constraint counts a leading space as part of the text.
        new = self.add_generation_prompt and not (self.continue_final_message or content)
        constraint = StructuredOutputs(grammar=reply.grammar) if reply.grammar else content
        return Prompt(tokens, Markup(reply.parser, reply.marker_token_ids, new), constraint)
