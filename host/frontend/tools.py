"""A request's tools and its `tool_choice`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, to_builtins
from msgspec.structs import replace

from hookspecs import RequestError
from hookspecs.chat import ToolName

MAX_TOOLS = 1024
PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}

Mode = Literal["auto", "required", "none"]


class Function(Struct, frozen=True, omit_defaults=True):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    strict_parameters: dict[str, Any] | None = None
    """It is enforced in place of `parameters`, and the model does not see it."""
    listed: bool = True
    """If not, it can be called but is left out of the prompt's tools: a message describes it."""
    input_schema: None = None
    """Another API's name for `parameters`."""

    def __post_init__(self) -> None:
        for name in "parameters", "strict_parameters":
            if (getattr(self, name) or {}).get("type", "object") != "object":
                raise ValueError(f'{name} must be a schema of "type": "object", in {self.name}')

    @property
    def is_strict(self) -> bool:
        return bool(self.strict or self.strict_parameters)

    @property
    def schema(self) -> dict[str, Any]:
        """The schema of its arguments. Undeclared ones are banned unless the schema allows them."""
        schema = self.strict_parameters or self.parameters or {"properties": {}}
        known, required = schema.get("properties"), schema.get("required", [])
        listed = isinstance(known, dict) and isinstance(required, list)
        if (
            listed
            and schema.keys() <= PLAIN_KEYWORDS
            and all(str(n) in schema["properties"] for n in required)
        ):
            schema = schema | {"additionalProperties": False}
        return schema if "$ref" in schema else schema | {"type": "object"}


class Tool(Struct, frozen=True):
    type: Literal["function"]
    function: Function

    def for_template(self) -> dict[str, Any]:
        shown = replace(self.function, strict_parameters=None)
        return {"type": self.type, "function": to_builtins(shown)}


class Named(Struct, frozen=True):
    name: str


class NamedTool(Struct, frozen=True):
    type: Literal["function"]
    function: Named


Tools = Annotated[list[Tool], Meta(max_length=MAX_TOOLS)]


def callable_functions(tools: list[Tool], choice: Mode | NamedTool) -> list[Function]:
    functions: dict[str, Function] = {}
    for tool in tools:
        if functions.setdefault(tool.function.name, tool.function) is not tool.function:
            raise RequestError(f"two tools are named {tool.function.name}", "tools")
    if isinstance(choice, NamedTool):
        if (name := choice.function.name) not in functions:
            raise RequestError(f"tool_choice names {name!r}, which is not in tools", "tool_choice")
        return [functions[name]]
    if choice == "required" and not functions:
        raise RequestError("tool_choice is required, but there are no tools", "tool_choice")
    return [] if choice == "none" else list(functions.values())
