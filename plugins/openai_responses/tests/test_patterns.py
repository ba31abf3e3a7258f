"""A custom tool's grammar, as the pattern that each chat format enforces."""

import json

import pytest

from hookhost_openai_responses.patterns import to_pattern
from hookspecs import ReplySpec, Tool, ToolCall
from hookspecs.lark import json_rule
from hookspecs.testing import FakeTemplate, read_reply
from support.templates import TEMPLATES, bundled

SUM = 'start: sum\nsum: sum "+" term | term\nterm: INT | "(" sum ")"\n%import common.INT'
EDITS = r"""
// A list of edits.
?start: "== Edits" LF edit+ "== End" LF?
edit: "add " /(.+)/ LF ("+" /(.*)/ LF)+ -> addition
    // Or else:
    | "drop " /(.+)/ LF
%import common.LF
"""
EDIT = "== Edits\nadd a.py\n+print(\"å\\t\", '<b>')\n+\ndrop b\n== End"


def allows(syntax, grammar, text):
    schema = {"type": "string", "pattern": to_pattern(syntax, grammar)}
    written = json.dumps(text, ensure_ascii=False)
    return FakeTemplate("").accepts(f"start: {json_rule(schema)}", written)


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (EDITS, [EDIT, EDIT + "\n"], ["", EDIT + "x", EDIT.replace("+print", "print")]),
        (EDITS.replace("\n", "\r\n"), [EDIT], [EDIT.replace("\n", "\r\n")]),
        (SUM, ["1", "1+" * 99 + "2", "(((((1+2)))))+(3)"], ["(1", "1)", "1+", "((1)"]),
        ('start: "a" start | "b"', ["b", "a" * 99 + "b"], ["a", "ba"]),
        ('start: "(" start* ")"', ["()", "(()(()))"], ["(()", "()()"]),
        ('start: "a"~2..3 "b"{2} ["c"] "d"~1', ["aabbd", "aaabbcd"], ["abbd", "aaaabbd", "aabd"]),
        ('start: "ab"i /c.d/s "0".."5"', ["ABc\nd3"], ["abC-d3", "abc-d6"]),
        ('start: "a.*|^$" /^x|y$/+', ["a.*|^$yx"], ["ab", "y"]),
        ('start: A "b"\nA: "a" "a"\n%ignore " "', [" aa  b ", "aab"], ["a ab"]),
        (
            "start: N W\n%import common.SIGNED_NUMBER -> N\n%import common (WORD)\nW: WORD",
            ["-1.5e3ab"],
            ["-ab"],
        ),
    ],
    ids=range(10),
)
def test_a_pattern_allows_what_its_grammar_does(grammar, good, bad):
    assert [text for text in good + bad if allows("lark", grammar, text)] == good


def test_a_regex_must_match_the_whole_text():
    regex = r"^(?P<n>\d+)[$^]$|no"
    assert [one for one in ("12$", "no", "12$x", "xno") if allows("regex", regex, one)] == [
        "12$",
        "no",
    ]


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        ("", "start is not defined"),
        ("start: other", "other is not defined"),
        ('start: "a"\nstart: "b"', "start is defined twice"),
        ('start: ("a"', "is malformed"),
        ('start[lazy]: "a"', "Lark that is unsupported"),
        ("%import os.secret", "Lark that is unsupported"),
        ("%import common.NOTHING", "common has no terminal NOTHING"),
        ('start: "(" start ")"', "no text matches it"),
        ("start: " + "(" * 9999, "nested too deep"),
        (
            "start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(60)) + 'r60: "a"',
            "too large",
        ),
    ],
    ids=range(10),
)
def test_a_grammar_that_cannot_be_enforced_is_refused_with_the_reason(grammar, reason):
    with pytest.raises(ValueError, match=reason):
        to_pattern("lark", grammar)


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_chat_format_enforces_it(name):
    template, format = bundled(name)
    text = {"type": "string", "pattern": to_pattern("lark", EDITS)}
    schema = {"properties": {"input": text}, "required": ["input"], "additionalProperties": False}
    reply = format.reply(ReplySpec(tools=[Tool("edit", schema, strict=True)], forced=True))
    call = ToolCall("edit", {"input": EDIT})
    written = format.write([call])
    if name in ("lfm25", "pythonic"):  # A pattern's text in single quotes can have no escapes.
        blank = format.write([ToolCall("edit", {"input": ""})])
        written = blank.replace("''", json.dumps(EDIT, ensure_ascii=False))
    assert template.accepts(reply.grammar, written)
    assert not template.accepts(reply.grammar, written.replace("drop", "dorp"))
    assert read_reply(reply, written).calls == (call,)
