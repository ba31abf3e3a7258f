"""Grammars for strings without escapes, and for lists of keys and values."""

import re
from collections.abc import Callable

from llguidance import regex_to_lark

from hookspecs.formats._rules import ANY, EMPTY, Lexeme, Rules, either, escape, regex, without
from hookspecs.formats._schemas import Branch, Schema, Unsupported
from hookspecs.lark import literal

STRING_KEYWORDS = {"enum", "format", "maxLength", "minLength", "pattern"}
UNSUPPORTED = {
    *("contains", "dependencies", "dependentRequired", "dependentSchemas", "if", "not"),
    *("maxProperties", "minProperties", "patternProperties", "propertyNames", "uniqueItems"),
    *("unevaluatedItems", "unevaluatedProperties"),
}

DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
FOURTH = "(0[48]|[2468][048]|[13579][26])"
DATE = rf"([1-9]\d{{3}}-({DAY})|([1-9]\d{FOURTH}|{FOURTH}00)-02-29)"
CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
TIME = rf"{CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{CLOCK})"
LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
BYTE, HEX = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)", "[0-9a-fA-F]"
HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
URI_TEXT = rf"([\w.~!$&'()*+,;=:@/?-]|%{HEX}{{2}})*"
FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "duration": rf"P(\d+W|{HOURS}|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({HOURS})?)",
    "email": rf"[\w%+-]+(\.[\w%+-]+)*@{LABEL}(\.{LABEL})+",
    "hostname": rf"{LABEL}(\.{LABEL})*",
    "ipv4": rf"{BYTE}(\.{BYTE}){{3}}",
    "ipv6": "|".join(
        [f"{HEX}{{1,4}}(:{HEX}{{1,4}}){{7}}", f"::({HEX}{{1,4}}(:{HEX}{{1,4}}){{0,6}})?"]
        + [f"({HEX}{{1,4}}:){{{n}}}(:|(:{HEX}{{1,4}}){{1,{7 - n}}})" for n in range(1, 7)]
    ),
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:{URI_TEXT}(#{URI_TEXT})?",
    "uuid": f"{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}",
}


def branches(schema: Schema) -> list[Branch]:
    """Those that have no keyword which only `%json` could enforce or refuse."""
    found = schema.branches()
    for keyword in sorted({key for branch in found for key in branch} & UNSUPPORTED):
        raise Unsupported(f"{keyword} is not supported in this model's calls")
    return found


def is_free(branch: Branch) -> bool:
    return branch["type"] == "string" and not branch.keys() & STRING_KEYWORDS


def text_of(branch: Branch) -> str:
    """A terminal's expression for the strings that a branch allows."""
    low, high = int(branch.get("minLength", 0)), branch.get("maxLength")
    parts = [f"/(?s:.{{{low},{'' if high is None else int(high)}}})/"]
    if "enum" in branch:
        parts.append(either(regex(value) if value else EMPTY for value in branch["enum"]))
    if "format" in branch:
        if branch["format"] not in FORMATS:
            raise Unsupported(f"the format {branch['format']!r} is not supported")
        parts.append(f"/{regex_to_lark(FORMATS[branch['format']], 'dw')}/")
    if "pattern" in branch:
        parts.append(f"/{regex_to_lark(_searching(branch['pattern']), 'dw')}/")
    return f"({' & '.join(parts)})"


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere. One with any anchor is anchored as a whole."""
    plain = re.sub(r"\\.|\[(\\.|[^\]\\])*\]", "", pattern)
    before, after = ("" if anchor in plain else "(?s:.*)" for anchor in "^$")
    inner = pattern.removeprefix("^")
    return f"{before}({inner.removesuffix('$') if plain.endswith('$') else inner}){after}"


def raw_string(
    rules: Rules, branch: Branch, close: str, ends: str, resumes_unless: str, text: str = ANY
) -> str:
    """A string that is among `text`, and `close`, which the string may hold too.

    A parser ends it where the regex `ends` follows `close`. If `close` is no token, the grammar
    must decide sooner: at the regex `resumes_unless`, whose texts begin those of `ends`.
    """
    body = f"({text} & {text_of(branch)})"
    if rules.has_token(close):
        return rules.spell(Lexeme(without(body, f"{escape(close)}({ends})")), close)
    once = f"({body} {regex(close)}) & ~/(?s:.*){escape(close)}(?s:.+)/"
    if not is_free(branch):
        return rules.terminal(once)
    more = f"({ANY} {regex(close)}) & ~/(?s:.*){escape(close)}(?s:.+)/"
    return f"{rules.terminal(once)} {rules.terminal(f'{more} & ~/({resumes_unless})(?s:.*)/')}*"


def pairs(
    rules: Rules,
    schema: Schema,
    branch: Branch,
    separator: str,
    any_key: str,
    pair: Callable[[str, str | Lexeme, Schema], str],
    order: Callable[[list[str]], list[str]] = list,
) -> str:
    """An object's members. `pair` spells one, from the separator or "", its key and its schema."""
    others = schema.part(branch.get("additionalProperties", True))
    required = branch.get("required", [])
    members = dict.fromkeys(required, others.node) | dict(branch.get("properties", {}))
    keys = order([*dict.fromkeys([*branch.get("properties", {}), *required])])
    first, rest = EMPTY, EMPTY
    if others.allowed:
        key = Lexeme(f"({any_key} & ~{either(map(literal, keys))})" if keys else any_key)
        rest = rules.add(f"({pair(separator, key, others)})*")
        first = rules.add(f"({pair('', key, others)} {rest})?")
    for name in reversed(keys):
        member = schema.part(members[name])
        if not member.allowed:
            if name in required:
                raise Unsupported(f"no value fits the required property {name!r}")
            continue
        optional = name not in required
        first = rules.add(f"{pair('', name, member)} {rest}" + (f" | {first}" if optional else ""))
        rest = rules.add(f"({pair(separator, name, member)}){'?' if optional else ''} {rest}")
    return first
