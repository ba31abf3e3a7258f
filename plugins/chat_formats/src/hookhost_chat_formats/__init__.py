"""Tool calls and reasoning, in the formats of released models."""

from collections.abc import Mapping
from itertools import chain
from typing import TypeVar

from hookspecs import ChatFormat, ChatTemplate, Config, ConfigError, Plugin, hookimpl
from hookspecs.validation import suggest

T = TypeVar("T")


class ChatFormats(Plugin):
    """Read and enforce tool calls and reasoning in the format of the model's chat template."""

    requires_api = (1, 1)

    @hookimpl
    def host_chat_format(self, config: Config, template: ChatTemplate) -> ChatFormat:
        from hookhost_chat_formats.formats import CALLS, HERMES, REASONING, TOOL_LISTS
        from hookspecs.formats import Format, find_calls, find_reasoning

        if config.reasoning_parser:
            reasoning = _named("--reasoning-parser", config.reasoning_parser, REASONING)
        else:
            reasoning = find_reasoning(template, filter(None, REASONING.values()))
        if config.tool_call_parser:
            variants = _named("--tool-call-parser", config.tool_call_parser, CALLS)
            return Format(template, find_calls(template, variants) or variants[0], reasoning)
        listed = (format for marker, format in TOOL_LISTS.items() if marker in template.source)
        calls = find_calls(template, chain(*CALLS.values())) or next(listed, None)
        return Format(template, calls or HERMES, reasoning, native=bool(calls))


def _named(flag: str, name: str, known: Mapping[str, T]) -> T:
    if name not in known:
        hint = suggest(name, known) or "; leave the flag out to go by the chat template"
        raise ConfigError(f"{flag} {name} is not one of {', '.join(known)}{hint}")
    return known[name]
