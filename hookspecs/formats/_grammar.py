"""The grammar of a whole reply."""

from hookspecs.chat import Tool
from hookspecs.errors import RequestError
from hookspecs.formats._markers import ID, SAMPLE_ID, opener, trigger
from hookspecs.formats._plan import Plan
from hookspecs.formats._rules import ANY, Lexeme, Rules, either, escape
from hookspecs.formats._schemas import Schema, Unsupported
from hookspecs.lark import adapt

ANY_OBJECT = {"type": "object"}
CALL_ID = Lexeme(f"/[a-zA-Z0-9]{{{len(SAMPLE_ID)}}}/")


class ReplyGrammar:
    def __init__(self, plan: Plan, rules: Rules) -> None:
        self._plan, self._rules = plan, rules
        spec = plan.spec
        schemas = [tool.schema if spec.forced or tool.strict else ANY_OBJECT for tool in spec.tools]
        self._schemas = [Schema(adapt(schema)) for schema in schemas]
        self._arguments = dict(map(self._arguments_of, spec.tools, self._schemas))
        self._lead = '"\\n"?' if spec.forced or not spec.content else ""
        """Some models begin with a line break. Constrained content might too."""

    def lark(self) -> str:
        plan, rules, reasoning = self._plan, self._rules, self._plan.reasoning
        answer = rules.add(self._answer())
        if not plan.may_think:
            return rules.lark(answer)
        endings = [f"{rules.text_until(reasoning.end)} {rules.spell(reasoning.gap)} {answer}"]
        if head := plan.thought_head:
            endings.append(self._after_text(head))
        if plan.in_thought:
            return rules.lark(either(endings))
        thought = f"{self._lead} {rules.spell(reasoning.start)} {either(endings)}"
        return rules.lark(f"{thought} | {answer}")

    def _answer(self) -> str:
        plan, rules, spec = self._plan, self._rules, self._plan.spec
        if plan.has_preface:
            return either([ANY, *map(self._after_text, plan.heads)])
        calls = [f"{rules.spell(opener(head))} {self._calls(head)}" for head in plan.heads]
        if spec.forced:
            return f"{self._lead} {either(calls)}"
        if spec.content:
            content = rules.add(f"%lark {{\n{spec.content}\n}}")
        elif plan.header:
            content = ANY
        else:
            starts = [*map(opener, plan.heads), *[plan.reasoning.start] * plan.may_think]
            content = rules.terminal(f"{ANY} & ~/({'|'.join(map(escape, starts))})(?s:.*)/")
        return either([f"{rules.spell(plan.header)} {content}", *calls])

    def _after_text(self, head: str) -> str:
        rest = self._rules.spell(opener(head).removeprefix(trigger(head)))
        return f"{self._rules.text_until(trigger(head))} {rest} {self._calls(head)}"

    def _calls(self, head: str) -> str:
        """From the first call's name on."""
        format = self._plan.calls
        last = self._spell(format.tail + format.end)
        if format.separator.isspace() and not format.end:  # Some write it after the last call too.
            last = either([last, self._spell(format.tail + format.separator)])
        between = self._spell(self._plan.follows.next_call)
        more = f"({between} {self._named(format.head)})*" if self._plan.parallel else ""
        return f"{self._named(head)} {more} {last}"

    def _named(self, head: str) -> str:
        """A name, the rest of the head, and that tool's arguments."""
        rest = head.partition("$name")[2]
        options = [f"{self._spell(name + rest)} {rule}" for name, rule in self._arguments.items()]
        return self._rules.add(either(options))

    def _spell(self, text: str) -> str:
        before, id, after = text.partition(ID)
        return self._rules.spell(before, CALL_ID, after) if id else self._rules.spell(text)

    def _arguments_of(self, tool: Tool, schema: Schema) -> tuple[str, str]:
        rules = self._rules
        rules.comment = f"the tool {tool.name}"
        try:
            rule = rules.add(self._plan.calls.arguments._rule(rules, schema, self._plan.follows))
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            reason = error if isinstance(error, Unsupported) else "its schema is malformed or deep"
            problem = f"the constraint cannot be enforced: {rules.comment}: {reason}"
            raise RequestError(problem, "tools") from None
        rules.comment = ""
        return tool.name, rule
