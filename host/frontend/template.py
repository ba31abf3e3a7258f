"""The model's chat template, and how it renders a conversation in the model's chat format."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from hookspecs import ChatFormat, Config, ConfigError, RequestError
from hookspecs.validation import describe, log_hint
from host.common.validation import QuotingError
from host.frontend.markup import BlamedFormat
from host.frontend.tokenizer import Tokenizer
from host.frontend.tool_turns import calls_as_text, fit_calls, gather_results, with_note
from host.frontend.traits import EFFORTS, Traits, Turn
from host.frontend.turns import alternate, begin_with_user, fit_leading_systems, fold_late_systems
from host.plugins.manager import Plugins

Tools = Sequence[Mapping[str, Any]]

RENDERER_NAMES = {"messages", "conversations", "self", "raise_exception", "strftime_now"}
REASONING_KEYS = "reasoning_content", "thinking"
"""Templates' other names for a message's `reasoning`."""
NO_TEMPLATE = "this model has no chat template; use /v1/completions, or --chat-template"
QUESTION = [{"role": "user", "content": "a"}]


def _with_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(text := message.get("content"), str):
        return message
    return {**message, "content": [{"type": "text", "text": text}]}


class Template:
    """Implements `hookspecs.ChatTemplate`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._pretrained = tokenizer.pretrained
        given = self._pretrained.chat_template or ""
        self.source: str = "\n".join(given.values()) if isinstance(given, dict) else given
        self.added_tokens = tokenizer.added_ids
        self.reserved = {
            *inspect.signature(self._pretrained.apply_chat_template).parameters,
            *self._pretrained.special_tokens_map,
            *RENDERER_NAMES,
        }
        """The variables that a request cannot set."""
        self._needs_parts = False
        plain = [{"role": "user", "content": "text0"}]
        if "text0" not in self.probe(plain):  # Some vision models' templates read only parts.
            self._needs_parts = "text0" in self.probe([*map(_with_parts, plain)])

    def render(self, messages: Sequence[Mapping[str, Any]], tools: Tools, **variables: Any) -> str:
        messages = [*map(_with_parts, messages)] if self._needs_parts else messages
        render = self._pretrained.apply_chat_template
        return str(render(list(messages), tools=list(tools) or None, tokenize=False, **variables))

    def probe(
        self, messages: Sequence[Mapping[str, Any]], tools: Tools = (), **variables: Any
    ) -> str:
        try:
            return self.render(messages, tools, **variables)
        except Exception:  # A template is a program, and can fail in any way.
            return ""


class ChatRenderer:
    def __init__(self, template: Template, format: ChatFormat) -> None:
        self.format = format
        self.refusal = None if template.source else (NO_TEMPLATE, "messages")
        """Why no conversation can be rendered, and the field at fault."""
        self.template = template
        self._traits = Traits(template)

    def render(
        self,
        turns: list[Turn],
        tools: Tools,
        variables: Mapping[str, Any],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        as_parts: Callable[[Turn], Turn] | None = None,
    ) -> str:
        if self.refusal:
            raise RequestError(*self.refusal)
        for name in sorted(variables.keys() & self.template.reserved):
            raise RequestError(f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
        turns, tools = self._fit(turns, tools)
        if as_parts and self._traits.image_parts:
            turns = [*map(as_parts, turns)]
        try:
            return self.template.render(
                turns,
                tools,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
                continue_final_message=continue_final_message,
                **variables,
            )
        except Exception as error:
            problem = f"the chat template refused the messages: {describe(error)[:1000]}"
            raise QuotingError(problem, "messages") from None

    def effort_variables(self, effort: str | None) -> dict[str, Any]:
        """The template's variables for a reasoning effort. It may have none."""
        if effort is None:
            return {}
        variables: dict[str, Any] = dict.fromkeys(self._switches, effort != "none")
        if self._efforts and (effort in self._efforts or effort != "none" or not variables):
            wanted = EFFORTS.index(effort)
            levels = [one for one in reversed(self._efforts) if one != "none" or effort == "none"]
            nearest = min(levels, key=lambda one: abs(EFFORTS.index(one) - wanted), default=effort)
            variables["reasoning_effort"] = nearest  # Of two that are as near, the higher.
        if not variables:
            log_hint("a reasoning effort")
        return variables

    @cached_property
    def _switches(self) -> list[str]:
        """The variable that turns reasoning on and off, if there is one."""
        if "enable_thinking" in self.template.source:
            return ["enable_thinking"]
        on, off = (
            self.template.probe(QUESTION, add_generation_prompt=True, thinking=value)
            for value in (True, False)
        )
        return ["thinking"] if on != off else []

    @cached_property
    def _efforts(self) -> list[str]:
        if "reasoning_effort" not in self.template.source:
            return []
        known = [one for one in EFFORTS if one in (self.format.efforts or EFFORTS)]
        return [one for one in known if self.template.probe(QUESTION, reasoning_effort=one)]

    def _fit(self, turns: list[Turn], tools: Tools) -> tuple[list[Turn], Tools]:
        traits, native = self._traits, self.format.native
        turns = gather_results(turns)
        if not traits.late_system:
            turns = fold_late_systems(turns)
        if native and traits.calls:
            turns = fit_calls(turns, traits)
        else:
            turns = calls_as_text(turns, self.format, native and traits.lone_results)
        if tools and not (native and traits.tools):
            turns, tools = with_note(turns, tools, self.format.example), ()
        if tools and not traits.undescribed_tools:
            tools = [{**one, "function": {"description": "", **one["function"]}} for one in tools]
        turns = begin_with_user(fit_leading_systems(turns, traits), traits)
        turns = turns if traits.any_order else alternate(turns)
        return [_with_reasoning_keys(turn) for turn in turns], tools


def _with_reasoning_keys(turn: Turn) -> Turn:
    return turn | dict.fromkeys(REASONING_KEYS, turn["reasoning"]) if "reasoning" in turn else turn


def find_renderer(tokenizer: Tokenizer, plugins: Plugins, config: Config) -> ChatRenderer:
    template = Template(tokenizer)
    found = plugins.ask_one(
        "a chat format",
        lambda name: plugins.call(name, "host_chat_format", config=config, template=template),
    )
    if not found:
        raise ConfigError("no plugin gives a chat format; install hookhost again")
    return ChatRenderer(template, BlamedFormat(*found))
