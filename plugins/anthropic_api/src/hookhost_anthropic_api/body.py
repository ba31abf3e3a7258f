"""The body of `POST /v1/messages`, and the chat request that it amounts to."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from hookhost_anthropic_api.messages import Cacheable, Message, SystemMessage, Text, Turn, to_turns
from hookspecs import RequestError
from hookspecs.generate import Length
from hookspecs.validation import convert, log_hint

HINTS = (
    *("cache_control", "container", "context_management", "diagnostics", "inference_geo"),
    *("mcp_servers", "metadata", "speed"),
)
HOSTED = re.compile(r"\w+_\d{8}|mcp_toolset|tool_search_tool_\w+")
"""The types of the tools that Anthropic runs itself, or trains its models on."""
MODES = {"auto": "auto", "any": "required", "none": "none"}
USUAL_EFFORT = "high"


class Tool(Cacheable, frozen=True):
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    type: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_hosted:
            log_hint(f"the hosted tool {self.type}")
        elif self.type not in (None, "custom"):
            raise ValueError(f"the type {self.type!r:.100} is not supported; use 'custom'")
        elif not self.name or self.input_schema is None:
            raise ValueError("a tool needs a name and an input_schema")

    @property
    def is_hosted(self) -> bool:
        return bool(HOSTED.fullmatch(self.type or ""))

    def for_chat(self) -> dict[str, Any]:
        description = self.description
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            description = f"{description or ''}\n\nExamples of its input: {examples}".lstrip()
        function = {"name": self.name, "description": description, "strict": self.strict}
        return {"type": "function", "function": function | {"parameters": self.input_schema}}


class ToolChoice(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def __post_init__(self) -> None:
        if self.type == "tool" and self.name is None:
            raise ValueError("name is required")

    def for_chat(self) -> dict[str, Any]:
        choice = MODES.get(self.type, {"type": "function", "function": {"name": self.name}})
        return {"tool_choice": choice, "parallel_tool_calls": not self.disable_parallel_tool_use}


class ThinkingOptions(Struct, frozen=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None
    display: str | None = None

    def __post_init__(self) -> None:
        for name in "budget_tokens", "display":
            if getattr(self, name):
                log_hint(f"thinking.{name}")


class OutputFormat(Struct, frozen=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct, frozen=True):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class Chat(NamedTuple):
    messages: list[Turn]
    tools: list[dict[str, Any]]
    fields: dict[str, Any]


class MessagesBody(Struct, frozen=True, kw_only=True):
    """The fields that the chat route lacks or spells differently. The others pass unchanged."""

    messages: Annotated[list[Message], Meta(min_length=1)]
    system: str | list[Text] = ""
    max_tokens: Length | None = None
    stream: bool = False
    tools: list[Tool] = []
    tool_choice: ToolChoice = ToolChoice("auto")
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """The beta's name for `output_config.format`."""

    def chat(self, rest: Mapping[str, Any]) -> Chat:
        turns = list(to_turns([SystemMessage(self.system), *self.messages]))
        own = self.tool_choice.for_chat() | {"max_tokens": self.max_tokens}
        if turns and turns[-1] == {"role": "assistant", "content": ""}:
            turns.pop()
        elif turns and turns[-1]["role"] == "assistant" and "tool_calls" not in turns[-1]:
            own["continue_final_message"] = True
        if format := self.output_config.format or self.output_format:
            own["structured_outputs"] = {"json": format.schema}
        own["reasoning_effort"] = self._effort()
        own = {name: value for name, value in own.items() if value is not None}
        for name in sorted(own.keys() & rest.keys()):
            raise RequestError(f"{name} is not supported beside Anthropic's field for it", name)
        return Chat(turns, self._chat_tools(), {**rest, **own})

    def _chat_tools(self) -> list[dict[str, Any]]:
        for tool in self.tools:
            if tool.is_hosted and tool.name == self.tool_choice.name:
                problem = f"tool_choice forces {tool.name}, a hosted tool that this server lacks"
                raise RequestError(problem, "tool_choice")
        return [tool.for_chat() for tool in self.tools if not tool.is_hosted]

    def _effort(self) -> str | None:
        if not self.thinking:
            return self.output_config.effort
        if self.thinking.type == "disabled":
            return "none"
        return self.output_config.effort or USUAL_EFFORT


def read_body(given: Mapping[str, Any]) -> tuple[MessagesBody, Chat]:
    for name in given.keys() & HINTS:
        log_hint(name)
    taken = {*MessagesBody.__struct_fields__, *HINTS}
    body = convert(given, MessagesBody)
    return body, body.chat({name: one for name, one in given.items() if name not in taken})
