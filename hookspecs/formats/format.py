"""A `ChatFormat` from its description, and the descriptions that fit a template."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hookspecs.chat import ChatTemplate, ReplyFormat, ReplySpec, ToolCall
from hookspecs.errors import RequestError
from hookspecs.formats._grammar import ReplyGrammar
from hookspecs.formats._markers import ID, MARKER, SAMPLE_ID
from hookspecs.formats._parser import Parser
from hookspecs.formats._plan import Plan
from hookspecs.formats._rules import Rules
from hookspecs.formats._syntax import to_json
from hookspecs.formats.description import CallFormat, Reasoning

_QUESTION = {"role": "user", "content": "a"}
_CALL = ToolCall("echo", {"x": "y\\z"})
_TOOL = {
    "name": _CALL.name,
    "description": "A sample to render.",
    "parameters": {"type": "object", "properties": {"x": {"type": "string"}}},
}


class Format:
    """A `ChatFormat` whose parser and grammar both come from `calls` and `reasoning`."""

    def __init__(
        self,
        template: ChatTemplate,
        calls: CallFormat,
        reasoning: Reasoning | None = None,
        native: bool = True,
    ) -> None:
        self.calls = calls
        self.reasoning = reasoning and replace(reasoning, gap=_gap(template, reasoning))
        self.native = native
        self.efforts = reasoning.efforts if reasoning else ()
        self.example = _joined(calls, [("<its name>", calls.arguments._example)])
        self._added_tokens = template.added_tokens

    def write(self, calls: Sequence[ToolCall]) -> str:
        return _write(self.calls, calls)

    def reply(self, spec: ReplySpec) -> ReplyFormat:
        try:
            return self._reply(self.calls, spec)
        except RequestError:
            if not self.calls.fallback:
                raise
            return self._reply(self.calls.fallback, spec)

    def _reply(self, calls: CallFormat, spec: ReplySpec) -> ReplyFormat:
        plan, tokens = Plan(calls, self.reasoning, spec), self._added_tokens
        markers = {marker for text in plan.texts() for marker in MARKER.findall(text)}
        constrained = plan.enforced or (spec.content and (plan.may_think or plan.header))
        return ReplyFormat(
            parser=partial(Parser, plan),
            marker_token_ids=frozenset(tokens[marker] for marker in markers & tokens.keys()),
            grammar=ReplyGrammar(plan, Rules(tokens)).lark() if constrained else None,
        )


def find_calls(template: ChatTemplate, formats: Iterable[CallFormat]) -> CallFormat | None:
    """The first format in which the template writes a call, or else whose head it writes."""
    formats = list(formats)
    text = _with_call(template, _CALL.arguments) or _with_call(template, to_json(_CALL.arguments))

    def has_head(format: CallFormat) -> bool:
        head = (format.heads[0] + format.arguments._opening).replace(ID, SAMPLE_ID)
        return "".join(head.replace("$name", _CALL.name).split()) in "".join(text.split())

    exact = (format for format in formats if _write(format, [_CALL]) in text)
    return next(exact, None) or next(filter(has_head, formats), None)


def find_reasoning(template: ChatTemplate, options: Iterable[Reasoning]) -> Reasoning | None:
    """The first whose markers are in the template, or else in the vocabulary."""
    options = list(options)
    in_source = (one for one in options if (one.answer or one.end) in template.source)
    in_tokens = (one for one in options if not one.answer and one.end in template.added_tokens)
    return next(in_source, None) or next(in_tokens, None)


def _with_call(template: ChatTemplate, arguments: Mapping[str, Any] | str) -> str:
    function = {"name": _CALL.name, "arguments": arguments}
    call = {"id": SAMPLE_ID, "type": "function", "function": function}
    messages: list[Mapping[str, Any]] = [
        _QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "b", "tool_call_id": SAMPLE_ID},
    ]
    return template.probe(messages, [{"type": "function", "function": _TOOL}])


def _gap(template: ChatTemplate, reasoning: Reasoning) -> str:
    thoughts = dict.fromkeys(["reasoning", "reasoning_content", "thinking"], "hm")
    text = template.probe([_QUESTION, {"role": "assistant", "content": "So.", **thoughts}])
    found = re.search(rf"hm\s*{re.escape(reasoning.end)}(\n*)So\.", text)
    return found[1] if found else reasoning.gap


def _write(format: CallFormat, calls: Sequence[ToolCall]) -> str:
    return _joined(format, [(name, format.arguments._write(values)) for name, values in calls])


def _joined(format: CallFormat, calls: Iterable[tuple[str, str]]) -> str:
    head, tail = (text.replace(ID, SAMPLE_ID) for text in (format.head, format.tail))
    texts = [head.replace("$name", name) + arguments + tail for name, arguments in calls]
    return format.start + format.separator.join(texts) + format.end
