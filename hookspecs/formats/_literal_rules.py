"""The grammar of `Literals`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from hookspecs.formats._notation import PHRASE, PYTHON_WORDS, WORD
from hookspecs.formats._rules import EMPTY, Lexeme, Rules, either, escape, without
from hookspecs.formats._schemas import Branch, Schema, Unsupported, fits
from hookspecs.formats._syntax import Follows, to_json
from hookspecs.formats._values import branches, is_free, pairs, raw_string, text_of
from hookspecs.lark import json_rule, literal

if TYPE_CHECKING:
    from hookspecs.formats.literals import Literals

HEX = "[0-9a-f]"
CODE = rf"x{HEX}{{2}}|u([0-9a-cef]{HEX}|d[0-7]){HEX}{{2}}|U000[1-9a-f]{HEX}{{4}}"
SINGLE_QUOTED = rf"""/'([^'\\\n]|\\([\\'"nrt]|{CODE}))*'/"""
CLOSING = r"}\]\x09-\x0d "
"""What may lie between a nested string and the next comma."""


class LiteralRules:
    def __init__(self, syntax: Literals, rules: Rules, follows: Follows) -> None:
        self._syntax, self._rules, self._follows = syntax, rules, follows

    def arguments(self, schema: Schema) -> str:
        objects = [branch for branch in branches(schema) if branch["type"] == "object"]
        return either(self._bare_pairs(schema, one, WORD, self._argument) for one in objects)

    def _argument(self, schema: Schema) -> str:
        syntax, (next_call, last) = self._syntax, self._follows
        more = f"{escape(syntax.separator)}{WORD}{escape(syntax.assign)}"
        endings = [next_call] if self._rules.has_token(last) else [next_call, last]
        sooner = "|".join([more, *(escape(one[:2]) for one in endings)])
        ends = (f"{more}|{escape(next_call)}", sooner) if syntax.quote else None
        return either(self._options(schema, ends))

    def _inner(self, schema: Schema) -> str:
        """A value in a list or an object. A schema may hold itself."""
        ends = f"[{CLOSING}]*(,|{escape(self._follows.next_call)})", f"[,{CLOSING}]"
        options = self._options(schema, ends if self._syntax.nested else None)
        key = () if schema.node is True else (self._rules.comment, id(schema.node))
        return self._rules.define(key, lambda: either(options))

    def _options(self, schema: Schema, ends: tuple[str, str] | None) -> Iterator[str]:
        """With the two regexes of `raw_string`, a string has no escapes."""
        syntax, rules = self._syntax, self._rules
        for branch in branches(schema):
            match branch["type"]:
                case "string":
                    if ends:
                        text = raw_string(rules, branch, syntax.quote, *ends)
                        yield f"{rules.spell(syntax.quote)} {text}"
                    else:
                        yield rules.terminal(_single_quoted(branch))
                    if not syntax.nested:
                        yield rules.add(json_rule(schema.standalone(branch)))
                case "array" | "object" if "enum" in branch:
                    yield from (rules.spell(syntax._literal(value)) for value in branch["enum"])
                case "array":
                    yield f'"[" {self._items(schema, branch)} "]"'
                case "object":
                    yield f'"{{" {self._members(schema, branch)} "}}"'
                case "boolean" | "null":
                    words = [word for word, value in PYTHON_WORDS.items() if fits(value, branch)]
                    yield from (literal(one) for one in words if one.islower() or not syntax.nested)
                case _:
                    yield rules.add(json_rule(schema.standalone(branch)))

    def _items(self, schema: Schema, branch: Branch) -> str:
        fixed, other = branch.get("prefixItems", []), schema.part(branch.get("items", True))
        low, high = int(branch.get("minItems", 0)), branch.get("maxItems")
        if not other.branches():
            high = len(fixed) if high is None else min(high, len(fixed))
        if high is not None and high < low:
            raise Unsupported("no list has as many items as minItems")
        leading = [*map(schema.part, fixed)][:high] or ([other] if high != 0 else [])
        separator, rest = literal(self._syntax.separator), EMPTY
        if high is None or high > len(leading):
            most = "" if high is None else int(high) - len(leading)
            rest = f"({separator} {self._inner(other)}){{{max(low - len(leading), 0)},{most}}}"
        for index, item in reversed([*enumerate(leading)]):
            both = f"{separator if index else ''} {self._inner(item)} {rest}"
            rest = self._rules.add(f"({both}){'' if index < low else '?'}")
        return rest

    def _members(self, schema: Schema, branch: Branch) -> str:
        if self._syntax.nested:
            return self._bare_pairs(schema, branch, PHRASE, self._inner)

        def pair(separator: str, key: str | Lexeme, member: Schema) -> str:
            if isinstance(key, str):
                quoted = either(map(literal, [repr(key), to_json(key)]))
            else:
                quoted = either(f"{literal(one)} {key.expression} {literal(one)}" for one in "'\"")
            return f"{self._rules.spell(separator, Lexeme(quoted), ': ')} {self._inner(member)}"

        return pairs(self._rules, schema, branch, self._syntax.separator, r"""/[^'"\\\n]*/""", pair)

    def _bare_pairs(
        self, schema: Schema, branch: Branch, keys: str, value: Callable[[Schema], str]
    ) -> str:
        syntax, rules = self._syntax, self._rules

        def pair(separator: str, key: str | Lexeme, member: Schema) -> str:
            if isinstance(key, str) and not re.fullmatch(keys, key):
                raise Unsupported(f"this model's calls cannot name the property {key!r}")
            return f"{rules.spell(separator, key, syntax.assign)} {value(member)}"

        return pairs(rules, schema, branch, syntax.separator, f"/{keys}/", pair, syntax._order)


def _single_quoted(branch: Branch) -> str:
    """An escape would not count as one character, so only a string without limits has any."""
    if is_free(branch):
        return SINGLE_QUOTED
    quote = literal("'")
    return " ".join([quote, without(text_of(branch), r"['\\\n]"), quote])
