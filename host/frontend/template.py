"""The model's chat template: which features it supports, and how it renders a conversation."""

import inspect
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any

from hookspecs import RequestError
from hookspecs.validation import describe
from host.common.validation import QuotingError
from host.frontend.default_format import CALL_END, CALL_START, to_json
from host.frontend.reply_parser import Thought
from host.frontend.tokenizer import Tokenizer

Turn = dict[str, Any]
Tools = Sequence[Mapping[str, Any]]

THOUGHTS = Thought("<think>", "</think>", "\n\n"), Thought("<|channel>thought", "<channel|>", "")
RENDERER_NAMES = {"messages", "conversations", "self", "raise_exception", "strftime_now"}

TOOLS_NOTE = f"""You can call these functions:
%s

To call one, reply in this form:
{CALL_START}
{{"name": "<its name>", "arguments": <a JSON object>}}
{CALL_END}
You will then be told what it returned."""
RESULTS_NOTE = "If that is enough, answer me now in plain words."  # Or small models call again.

PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "A sample to render.",
        "parameters": {"type": "object", "properties": {"x": {"type": "string"}}},
    },
}
PROBE_CALL = {"id": "1", "type": "function", "function": {"name": "echo", "arguments": {"x": "y"}}}


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._pretrained = pretrained = tokenizer.pretrained
        self._source = str(pretrained.chat_template)
        self._reserved = {
            *inspect.signature(pretrained.apply_chat_template).parameters,
            *pretrained.special_tokens_map,
            *RENDERER_NAMES,
        }
        known = self._source + "".join(tokenizer.added_ids)
        self._thought = next((one for one in THOUGHTS if one.end in known), None)

    @cached_property
    def knows_tools(self) -> bool:
        """Whether it renders tools, and writes calls in a format that the host parses."""
        call = {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}
        result = {"role": "tool", "content": "z", "tool_call_id": "1"}
        text = self._probe([{"role": "user", "content": "a"}, call, result], [PROBE_TOOL])
        written = re.search(CALL_START + r'\s*(\{\s*"name":\s*"echo"|<function=echo>)', text)
        return "probe" in text and bool(written)

    def render(
        self,
        turns: list[Turn],
        tools: Tools,
        variables: Mapping[str, Any],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        if not self._pretrained.chat_template:
            problem = "this model has no chat template; use /v1/completions, or --chat-template"
            raise RequestError(problem, "messages")
        for name in sorted(variables.keys() & self._reserved):
            raise RequestError(f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
        uses_tools = tools or any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns)
        try:
            turns = self._with_one_system(turns)
            if uses_tools and not self.knows_tools:
                turns, tools = self._with_note(_as_text(turns), tools), ()
            text: str = self._pretrained.apply_chat_template(
                turns,
                tools=list(tools) or None,
                tokenize=False,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
                continue_final_message=continue_final_message,
                **variables,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            problem = f"the chat template refused the messages: {describe(error)[:1000]}"
            raise QuotingError(problem, "messages") from None
        return text

    def thought_after(self, prompt: str, begun: str) -> Thought | None:
        """The reply's reasoning markers. The prompt ends with what the client has `begun`."""
        thought, prompt = self._thought, prompt[-100:].rstrip()
        if not thought or prompt.endswith(thought.end) or thought.end in begun:
            return None
        if prompt.endswith(thought.start) or begun.lstrip().startswith(thought.start):
            return thought._replace(start="")
        return None if begun else thought

    def effort_variables(self, effort: str | None) -> dict[str, Any]:
        """The template's variables for a reasoning effort."""
        if effort is None:
            return {}
        offers = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        variables = {name: value for name, value in offers.items() if name in self._source}
        reasons = self._thought and self._thought.end in self._source
        if not variables and (effort != "none" or reasons):
            problem = "this model's chat template has no setting for the amount of reasoning"
            raise RequestError(problem, "reasoning_effort")
        return variables

    def _with_one_system(self, turns: list[Turn]) -> list[Turn]:
        """Many templates refuse a second system message, or keep only one of them."""
        leading = list(takewhile(lambda turn: turn["role"] == "system", turns))
        if len(leading) < 2 or self._systems > 1:
            return turns
        joined = "\n\n".join(turn["content"] for turn in leading)
        return [turns[0] | {"content": joined}, *turns[len(leading) :]]

    def _with_note(self, turns: list[Turn], tools: Tools) -> list[Turn]:
        if not tools:
            return turns
        note = TOOLS_NOTE % "\n".join(to_json(tool["function"]) for tool in tools)
        first, *rest = turns
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{note}"}, *rest]
        if self._systems:
            return [{"role": "system", "content": note}, *turns]
        return [first | {"content": f"{note}\n\n{first['content']}"}, *rest]

    @cached_property
    def _systems(self) -> int:
        """How many of two system messages the template renders."""
        system, user = {"role": "system", "content": "probe"}, {"role": "user", "content": "a"}
        return max(self._probe([*[system] * n, user], None).count("probe") for n in (1, 2))

    def _probe(self, turns: list[Any], tools: list[Any] | None) -> str:
        try:
            return str(self._pretrained.apply_chat_template(turns, tools=tools, tokenize=False))
        except Exception:
            return ""


def _as_text(turns: list[Turn]) -> list[Turn]:
    """Calls as the assistant's text, and their results as the user's."""
    names = {c["id"]: c["function"]["name"] for turn in turns for c in turn.get("tool_calls", ())}
    plain: list[Turn] = []

    def told(turn: Turn) -> str:
        if turn["role"] == "user":
            return f"\n{turn['content']}"
        return f"{names.get(turn.get('tool_call_id'), 'The call')} returned: {turn['content']}"

    for _, group in groupby(turns, key=lambda turn: turn["role"] in ("tool", "user")):
        run = list(group)
        if any(turn["role"] == "tool" for turn in run):  # As one: roles may have to alternate.
            note = ["", RESULTS_NOTE] if run[-1]["role"] == "tool" else []
            plain.append({"role": "user", "content": "\n".join([*map(told, run), *note])})
        else:
            plain += map(_with_calls_as_text, run)
    return plain


def _with_calls_as_text(turn: Turn) -> Turn:
    turn = dict(turn)
    calls = [to_json(call["function"]) for call in turn.pop("tool_calls", ())]
    texts = [turn["content"], *(f"{CALL_START}\n{call}\n{CALL_END}" for call in calls)]
    return turn | {"content": "\n".join(filter(None, texts))}
