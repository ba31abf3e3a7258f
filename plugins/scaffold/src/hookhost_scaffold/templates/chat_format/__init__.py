"""A hookhost plugin that reads and enforces tool calls in invoke tags."""

from hookspecs import ChatFormat, ChatTemplate, Config, Plugin, hookimpl
from hookspecs.formats import CallFormat, Format, Reasoning, Tags, find_calls, find_reasoning

# The parser and the grammar both come from this. For other arguments, use Json or Literals.
CALLS = CallFormat(
    '<invoke name="$name">\n$arguments</invoke>',
    Tags('<arg name="$key">$value</arg>\n'),
    separator="\n",
    start="<calls>\n",
    end="\n</calls>",
)
REASONING = Reasoning("<plan>", "</plan>")


class InvokeFormat(Plugin):
    """Read tool calls in invoke tags, if the chat template writes them so."""

    requires_api = (1, 1)

    @hookimpl
    def host_chat_format(self, config: Config, template: ChatTemplate) -> ChatFormat | None:
        asked = config.tool_call_parser
        if asked == "my_plugin" or (not asked and find_calls(template, [CALLS])):
            thinks = config.reasoning_parser != "none"
            return Format(template, CALLS, find_reasoning(template, [REASONING] * thinks))
        return None
