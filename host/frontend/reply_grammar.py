"""What a chat reply may contain: a grammar for the engine, and markers for the reply parser."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hookspecs import StructuredOutputs
from host.engine.structured.grammar import json_rule, literal, to_lark
from host.frontend.default_format import CALL_END, CALL_START, call_head
from host.frontend.reply_parser import Markup, Thought
from host.frontend.tools import Function


@dataclass(frozen=True)
class ReplyGrammar:
    added_ids: Mapping[str, int]
    thought: Thought | None
    content: StructuredOutputs | None
    functions: Sequence[Function]
    forced: bool
    """Whether a tool call is forced. Only then are non-strict functions' schemas enforced."""
    several: bool
    """Whether it may hold more than one call."""

    def markup(self) -> Markup:
        markers = [*(self.thought or ()), *([CALL_START, CALL_END] if self.functions else ())]
        tags = {marker.partition(">")[0] + ">" for marker in markers}
        return Markup(
            self.thought,
            {function.name: function.schema for function in self.functions},
            self._enforces_calls,
            forced=self.forced,
            either=bool(self.forced or self.content),
            token_ids=frozenset(self.added_ids[tag] for tag in tags if tag in self.added_ids),
        )

    def constraint(self) -> StructuredOutputs | None:
        if self._enforces_calls or (self.content and self.thought):
            return StructuredOutputs(grammar="\n".join(self._rules()))
        return self.content

    @property
    def _enforces_calls(self) -> bool:
        binding = self.forced or self.content or not self.several
        return any(binding or function.strict for function in self.functions)

    def _rules(self) -> list[str]:
        rules = ["TEXT: /(?s:.*)/"]
        if self.content and not self.forced:
            rules.append(f"content: %lark {{\n{to_lark(self.content)}\n}}")
        if self.functions:
            rules += self._call_rules()
        rules.append(f"answer: {self._answer()}")
        if not self.thought:
            return ["start: answer", *rules]
        start, end, gap = self.thought
        rules += self._text_until("thought", end)
        thought = f"{self._spell(start)} thought {literal(gap) if gap else ''}"
        return [f"start: ({thought}){'?' if start else ''} answer", *rules]

    def _answer(self) -> str:
        if self.forced:
            return "calls"
        if self.content:
            return "content | calls" if self.functions else "content"
        return "TEXT | preface call more"

    def _call_rules(self) -> list[str]:
        start, options, rules = self._spell(CALL_START), [], []
        for number, function in enumerate(self.functions):
            schema = function.schema if self.forced or function.strict else {"type": "object"}
            rules.append(f"// the tool {function.name}\narguments_{number}: {json_rule(schema)}")
            options.append(f"{literal(call_head(function.name))} arguments_{number}")
        return [
            *rules,
            *self._text_until("preface", CALL_START),
            f'call: ({" | ".join(options)}) "}}\\n" {self._spell(CALL_END)}',
            f'more: ("\\n" {start} call)*' if self.several else 'more: ""',
            f"calls: {start} call more",
        ]

    def _text_until(self, rule: str, marker: str) -> list[str]:
        """A model may spell a marker out even if it has a token for it."""
        spelt = literal(marker).replace("<", "\\u003c")  # Or it would look like fixed text.
        as_token = f" | TEXT {self._spell(marker)}" if marker in self.added_ids else ""
        return [f"{rule}: {rule}_text{as_token}", f"{rule}_text[lazy]: TEXT {spelt}"]

    def _spell(self, marker: str) -> str:
        """llguidance matches a token like <tag> only by its id."""
        tag, end, rest = marker.partition(">")
        if tag + end not in self.added_ids:
            return literal(marker) if marker else ""
        return f"<[{self.added_ids[tag + end]}]> {literal(rest) if rest else ''}"
