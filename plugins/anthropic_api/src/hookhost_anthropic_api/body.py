"""The body of `POST /v1/messages`, and the chat request that it amounts to."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from hookhost_anthropic_api.errors import NoThread
from hookhost_anthropic_api.messages import Message, SystemMessage, Text, Turn, to_turns
from hookhost_anthropic_api.tools import Tool, Toolbox, ToolChoice
from hookspecs import RequestError
from hookspecs.generate import Length
from hookspecs.validation import convert, log_hint

HINTS = (
    *("cache_control", "container", "context_management", "diagnostics", "inference_geo"),
    *("mcp_servers", "metadata", "speed", "thread"),
)
USUAL_EFFORT = "high"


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


class Thread(Struct, frozen=True):
    type: Literal["create", "continue"]


class Threaded(Struct, frozen=True):
    """It is read first, since a thread's next turn may leave out what is otherwise required."""

    thread: Thread = Thread("create")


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
        toolbox = Toolbox(self.tools, self.tool_choice)
        turns = list(to_turns(SystemMessage(self.system), self.messages, toolbox.describe))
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
        return Chat(turns, toolbox.chat_tools(), {**rest, **own})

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
    if convert(given, Threaded).thread.type == "continue":
        raise NoThread
    if "compaction" in given:
        raise RequestError("compaction is not supported; ask the model for a summary", "compaction")
    body = convert(given, MessagesBody)
    return body, body.chat({name: one for name, one in given.items() if name not in taken})
