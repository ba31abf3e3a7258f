"""Arguments that are not JSON are held to their schema all the same."""

import jsonschema
import pytest

from hookspecs import ReplySpec, RequestError, Tool, ToolCall
from hookspecs.testing import read_reply
from support.templates import bundled

NAMES = ["qwen3_coder", "gemma4", "lfm25"]
NAMES += [pytest.param(name, marks=pytest.mark.slow) for name in ("glm47", "pythonic")]
TREE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/tree"}}}
SHORT = {"type": "string", "maxLength": 2}
CASES = [
    # A schema, a value that fits, and one that does not.
    ({"type": "string", "pattern": "^[A-C]{2}$"}, "AB", "ABC"),
    ({"type": "string", "pattern": "b/", "maxLength": 4}, "ab/c", "abc"),
    ({"type": "string", "minLength": 2, "maxLength": 3}, "éé", "é"),
    ({"type": "string", "format": "date"}, "2024-02-29", "2023-02-29"),
    ({"type": "string", "format": "date-time"}, "2025-12-31T23:59:59Z", "2025-12-31"),
    ({"type": "string", "format": "ipv6"}, "fe80::1", "fe80::1::2"),
    ({"enum": ["a b", "", 3, None]}, "a b", "a"),
    ({"const": {"a": [1]}}, {"a": [1]}, {"a": [2]}),
    ({"type": "integer", "minimum": 3, "maximum": 12}, 12, 13),
    ({"anyOf": [SHORT, {"type": "integer", "minimum": 100, "maximum": 999}]}, 100, "abc"),
    ({"anyOf": [SHORT, {"type": "array", "items": SHORT, "maxItems": 2}]}, ["a"], [1]),
    ({"type": "array", "items": {"enum": [1]}, "minItems": 2, "maxItems": 3}, [1, 1], [1]),
    ({"type": "array", "prefixItems": [SHORT, {"type": "null"}], "items": False}, ["a"], [None]),
    ({"type": "object", "additionalProperties": {"type": "boolean"}}, {"a b": True}, {"a": 1}),
    ({"allOf": [{"$ref": "#/$defs/tree"}]}, {"next": {"next": {}}}, {"next": {"next": 1}}),
]


def forced(name, schema):
    whole = {"type": "object", "additionalProperties": False, "required": ["x"]}
    whole["properties"] = {"a": {"type": "null"}, "x": schema, "z": {"enum": [0]}}
    whole["$defs"] = {"tree": TREE | {"additionalProperties": False}}
    spec = ReplySpec(tools=[Tool("f", whole)], forced=True, parallel=False)
    return whole, bundled(name)[1].reply(spec)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("schema", "good", "bad"), CASES, ids=range(len(CASES)))
def test_a_value_is_held_to_its_schema(name, schema, good, bad):
    template, format = bundled(name)
    whole, reply = forced(name, schema)
    for arguments in {"x": good}, {"a": None, "x": good, "z": 0}:
        text = format.write([ToolCall("f", arguments)])
        assert template.accepts(reply.grammar, text)
        assert read_reply(reply, text).calls == (("f", arguments),)
    for arguments in {"x": bad}, {"a": None}, {"x": good, "zz": 0}:
        assert not template.accepts(reply.grammar, format.write([ToolCall("f", arguments)]))
    for seed in range(3):
        [call] = read_reply(reply, template.sample(reply.grammar, seed, [": ", ":"])).calls
        jsonschema.validate(call.arguments, whole, format_checker=jsonschema.FormatChecker())


def test_a_tagged_value_that_is_no_string_may_use_any_keyword_that_json_may():
    template, format = bundled("qwen3_coder")
    shapes = [{"type": "null"}, {"type": "object", "minProperties": 1}]
    grammar = forced("qwen3_coder", {"oneOf": shapes})[1].grammar
    texts = [format.write([ToolCall("f", {"x": value})]) for value in ({"k": 1}, None, {})]
    assert [template.accepts(grammar, text) for text in texts] == [True, True, False]


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems is not supported"),
        ({"oneOf": [SHORT, SHORT]}, "oneOf is not supported; write anyOf"),
        ({"type": "string", "format": "colour"}, "the format 'colour' is not"),
        ({"$ref": "other.json"}, r"\$ref 'other.json' is not in the schema"),
        ({"enum": []}, "no value fits the required property 'x'"),
        ({"type": "object", "properties": {"a:b": {}}}, "this model's calls cannot name"),
        ({"type": "object", "properties": 5}, "its schema is malformed"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_name(schema, reason):
    with pytest.raises(RequestError, match=f"the tool f: {reason}"):
        forced("gemma4", schema)


def test_qwen_is_held_to_json_where_its_tags_cannot_enforce_a_schema():
    template, _ = bundled("qwen3_coder")
    reply = forced("qwen3_coder", {"oneOf": [SHORT, {"type": "null"}]})[1]
    good, bad = (bundled("hermes")[1].write([ToolCall("f", {"x": x})]) for x in ("ab", "abc"))
    assert [template.accepts(reply.grammar, text) for text in (good, bad)] == [True, False]
    assert read_reply(reply, good).calls == (("f", {"x": "ab"}),)
