"""A message's tools, as the functions that a chat offers the model."""

import json
import re
from typing import Any, Literal

from msgspec import Struct

from hookhost_anthropic_api.messages import Cacheable
from hookspecs import RequestError
from hookspecs.chat import ToolName
from hookspecs.validation import log_hint

HOSTED = re.compile(r"\w+_\d{8}|mcp_toolset|tool_search_tool_\w+")
"""The types of the tools that Anthropic runs itself, or trains its models on."""
MODES = {"auto": "auto", "any": "required", "none": "none"}


class Tool(Cacheable, frozen=True):
    name: ToolName = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    type: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_hosted:
            log_hint(f"the hosted tool {self.type}")
        elif self.type not in (None, "custom"):
            raise ValueError(f"the type {self.type!r:.100} is not supported; use 'custom'")
        elif not self.name or self.input_schema is None:
            raise ValueError("a tool needs a name and an input_schema")
        elif self.input_schema.get("type", "object") != "object":
            raise ValueError('input_schema must have "type": "object"')

    @property
    def is_hosted(self) -> bool:
        return bool(HOSTED.fullmatch(self.type or ""))

    def function(self) -> dict[str, Any]:
        description = self.description
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            description = f"{description or ''}\n\nExamples of its input: {examples}".lstrip()
        return {"name": self.name, "description": description, "parameters": self.input_schema}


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


class Toolbox:
    def __init__(self, tools: list[Tool], choice: ToolChoice) -> None:
        if any(tool.is_hosted and tool.name == choice.name for tool in tools):
            problem = f"tool_choice forces {choice.name}, a hosted tool that this server lacks"
            raise RequestError(problem, "tool_choice")
        self._tools = [tool for tool in tools if not tool.is_hosted]
        self._deferred = {tool.name: tool for tool in self._tools if tool.defer_loading}
        self._described: set[str] = set()

    def describe(self, name: str) -> str:
        """A deferred tool is described where it was found, so the prompt's start stays cached."""
        if name not in self._deferred or name in self._described:
            return f"You can call {name}."
        self._described.add(name)
        return (
            f"You can now call: {json.dumps(self._deferred[name].function(), ensure_ascii=False)}"
        )

    def chat_tools(self) -> list[dict[str, Any]]:
        """Call it once the messages have been read."""
        functions = [
            tool.function() | {"strict": tool.strict, "listed": tool.name not in self._described}
            for tool in self._tools
        ]
        return [{"type": "function", "function": function} for function in functions]
