"""What each format makes of a model's reply, with its slips."""

import cProfile
import pstats

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hookspecs import Config, ConfigError, ReplySpec, Tool, ToolCall
from hookspecs.testing import FakeTemplate, Reply, call_hook, load_plugin, read_reply
from support.templates import TEMPLATES, bundled

STRING = {"type": "string"}
SCHEMA = {"properties": {"x": STRING, "n": {"type": "integer"}}, "required": ["x"]}
TOOLS = [Tool("f", SCHEMA), Tool("g", {})]
F, G, BOTH = ToolCall("f", {"x": "y"}), ToolCall("g", {}), ToolCall("f", {"x": "y", "n": 2})
OPEN = "<think>\n"


def read(name, text, prompt="", **spec):
    """It must read the same however it is split."""
    reply = bundled(name)[1].reply(ReplySpec(prompt=prompt, **{"tools": TOOLS} | spec))
    whole = read_reply(reply, text)
    for cut in range(len(text)):
        assert read_reply(reply, [text[:cut], text[cut:]]) == whole
    return whole


def calls(*calls, **texts):
    return Reply(calls=calls, **texts)


def xml(value, key="x"):
    return f"<function=f>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_s_own_calls_are_read_and_enforced(name):
    template, format = bundled(name)
    made = [ToolCall("f", {"x": "a'\"\n\\é"}), G][: 1 + format.calls.parallel]
    text = template.exchange(made)[1].removesuffix("<|im_end|>")
    assert (format.native, format.write(made)) == (True, text.lstrip("\n"))
    assert read(name, text) == read(name, text, forced=True) == calls(*made)
    forced = format.reply(ReplySpec(tools=TOOLS, forced=True)).grammar
    assert template.accepts(forced, text)
    assert not template.accepts(forced, format.write([ToolCall("f", {"n": 1})]))


@pytest.mark.parametrize("tokens", [None, []], ids=["markers are tokens", "spelt out"])
def test_a_line_break_may_follow_the_last_enforced_call(tokens):
    template = FakeTemplate(TEMPLATES["qwen3_xml"], tokens)
    format = call_hook(
        load_plugin("chat_formats"), "host_chat_format", config=Config(), template=template
    )
    grammar = format.reply(ReplySpec(tools=TOOLS, forced=True)).grammar
    assert template.accepts(grammar, format.write([F]) + "\n")


JSON = '{"name": "f", "arguments": {"x": "y"}}'
LLAMA = '{"name": "f", "parameters": {"x": "y"}}'
GEMMA = 'call:f{x:<|"|>y<|"|>}'
GLM = "f<arg_key>x</arg_key><arg_value>y</arg_value>"
DEEPSEEK = '<｜tool▁call▁begin｜>f<｜tool▁sep｜>{"x": "y"}'
ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
HARMONY = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x":"y"}'
READINGS = [
    # No opening tag.
    ("qwen3_coder", xml("y"), calls(F)),
    ("qwen3_coder", "I will.\n\n" + xml("y"), calls(F, content="I will.")),
    ("hermes", JSON + "\n</tool_call>", calls(F)),
    ("hermes", JSON, calls(F)),
    ("gemma4", GEMMA + "<tool_call|>", calls(F)),
    ("glm47", GLM + "</tool_call>", calls(F)),
    ("ministral", 'f[ARGS]{"x": "y"}', calls(F)),
    ("deepseek_v31", DEEPSEEK + "<｜tool▁call▁end｜>", calls(F)),
    ("lfm25", "[f(x='y')]<|tool_call_end|>", calls(F)),
    # A missing closing tag.
    ("hermes", f"<tool_call>\n{JSON}\n<tool_call>\n{JSON}\n", calls(F, F)),
    (
        "qwen3_coder",
        xml("y").removesuffix("</tool_call>") + f"<tool_call>\n{xml('y')}",
        calls(F, F),
    ),
    ("qwen3_coder", xml("y").replace("</parameter>\n", ""), calls(F)),
    ("qwen3_coder", xml("y\n<parameter=n>\n2"), calls(BOTH)),
    ("qwen3_coder", "<function=f><parameter=x>y<parameter=n>2</parameter></function>", calls(BOTH)),
    ("gemma4", f"<|tool_call>{GEMMA}<|tool_call>call:g{{}}", calls(F, G)),
    ("glm47", f"<tool_call>{GLM}", calls(F)),
    ("deepseek_v31", "<｜tool▁calls▁begin｜>" + DEEPSEEK, calls(F)),
    ("lfm25", '<|tool_call_start|>[f(x="y", n=2,), g()]', calls(BOTH, G)),
    # Other spellings.
    ("hermes", '<tool_call>{"arguments": "{\\"x\\": \\"y\\"}", "name": "f"}', calls(F)),
    ("hermes", f'<tool_call>[{LLAMA}, {{"name": "g"}}]</tool_call>', calls(F, G)),
    ("hermes", f"<tool_call>{xml('y')}", calls(F)),
    ("qwen3_xml", f"<tool_call>{JSON}</tool_call>", calls(F)),
    ("llama3", f"<|python_tag|>{LLAMA}; {LLAMA}", calls(F, F)),
    ("llama3", '{"type": "function", ' + LLAMA[1:], calls(F)),
    ("llama3", LLAMA.replace(" ", ""), calls(F)),
    ("mistral", f"[TOOL_CALLS] [{JSON}]", calls(F)),
    ("mistral", '[TOOL_CALLS]f[ARGS]{"x": "y"}[TOOL_CALLS]g[CALL_ID]1[ARGS]{}', calls(F, G)),
    ("gpt_oss", ANALYSIS + HARMONY, calls(F, reasoning="hm")),
    ("gpt_oss", "<|channel|>analysis to=functions.g code<|message|>{}", calls(G)),
    # Markers in values.
    ("qwen3_coder", xml("<function=g>"), calls(ToolCall("f", {"x": "<function=g>"}))),
    ("qwen3_coder", xml(xml("y")), calls(ToolCall("f", {"x": xml("y")}))),
    (
        "glm47",
        f"<tool_call>{GLM}</arg_value></tool_call>",
        calls(ToolCall("f", {"x": "y</arg_value>"})),
    ),
    # Text around calls.
    ("hermes", f"A\n<tool_call>{JSON}</tool_call>\nB", calls(F, content="A\nB")),
    ("qwen3_coder", f"{xml('y')}\nAnd\n{xml('y')}\nSo.", calls(F, F, content="\nAnd\nSo.")),
    (
        "hermes",
        f"<tool_call>{{</tool_call><tool_call>{JSON}",
        calls(F, content="<tool_call>{</tool_call>"),
    ),
    (
        "qwen3_coder",
        xml("y") + "<function=h></function>",
        calls(F, content="<function=h></function>"),
    ),
    # Reasoning.
    ("hermes", "<think>\nhm\n</think>\n\n  so", Reply("hm", "  so")),
    ("hermes", "<think>\n\n</think>\n\nso", Reply("", "so")),
    ("hermes", "<think>cut of", Reply("cut of")),
    ("hermes", f"<think>{JSON}</think>so", Reply(JSON, "so")),
    ("hermes", f"<think>{JSON} or not", Reply(f"{JSON} or not")),
    ("hermes", f"<think>{JSON} so\n<tool_call>{JSON}", calls(F, reasoning=f"{JSON} so")),
    ("gemma4", "<|channel>thought\nhm\n<channel|>so", Reply("hm", "so")),
    ("ministral", "[THINK]hm[/THINK]so", Reply("hm", "so")),
    ("gpt_oss", f"{ANALYSIS}<|channel|>final<|message|> so ", Reply("hm", " so ")),
    (
        "gpt_oss",
        f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{HARMONY}",
        calls(F, reasoning="hm", content="Wait."),
    ),
]


@pytest.mark.parametrize(("name", "text", "expected"), READINGS, ids=range(len(READINGS)))
def test_a_reply_is_read(name, text, expected):
    assert read(name, text) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "a <think>b</think> <tool_c"),
        ("hermes", '<tool_call>{"name": "f", "args": {"x": "y"}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"x": "\\ud800"}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": NaN}}</tool_call>'),
        ("hermes", f"Like this:\n```\n{JSON}\n```"),
        ("llama3", f"{LLAMA} is how one calls."),
        ("llama3", '{"name": "Ada", "parameters": {}}'),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=x>\ncut sho"),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=n>\n2\n</parameter>\n"),
        ("glm47", "<tool_call>g"),
        ("lfm25", "<|tool_call_start|>[f(x=__import__('os'))]<|tool_call_end|>"),
    ],
)
def test_what_only_looks_like_a_call_is_content(name, text):
    assert read(name, text) == Reply(content=text)


@pytest.mark.parametrize("spec", [{}, {"parallel": False}, {"forced": True}])
def test_a_call_ends_an_unclosed_thought(spec):
    template, format = bundled("qwen3_xml")
    text = f"hm\n<tool_call>\n{xml('y')}"
    assert read("qwen3_xml", text, OPEN, **spec) == calls(F, reasoning="hm")
    grammar = format.reply(ReplySpec(prompt=OPEN, tools=TOOLS, **spec)).grammar
    assert not spec or template.accepts(grammar, text)


@pytest.mark.parametrize("spec", [{"parallel": False}, {"forced": True}])
def test_an_enforced_call_has_the_template_s_form(spec):
    template, format = bundled("qwen3_xml")
    grammar = format.reply(ReplySpec(tools=TOOLS, **spec)).grammar
    assert template.accepts(grammar, f"<tool_call>\n{xml('y')}")
    assert not template.accepts(grammar, f"<tool_call>\n{JSON}\n</tool_call>")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen3_coder", "So " + xml("y"), calls(F, content="So")),
        ("gpt_oss", ANALYSIS + HARMONY, calls(F, reasoning="hm")),
        ("gpt_oss", f"{ANALYSIS}<|channel|>final<|message|>so", Reply("hm", "so")),
        ("llama3", f"<|python_tag|>{LLAMA}", calls(F)),
        ("llama3", f"Say {LLAMA}", Reply(content=f"Say {LLAMA}")),
    ],
)
def test_a_strict_tool_is_enforced_after_each_head(name, text, expected):
    template, format = bundled(name)
    tools = [Tool("f", SCHEMA, strict=True)]
    grammar = format.reply(ReplySpec(tools=tools)).grammar
    assert (template.accepts(grammar, text), read(name, text, tools=tools)) == (True, expected)
    assert not expected.calls or not template.accepts(grammar, text.replace("x", "n"))


@pytest.mark.parametrize("name", ["llama3", "gpt_oss", "gemma4"])
def test_constrained_content_is_not_taken_for_a_call(name):
    template, format = bundled(name)
    spec = {"content": 'start: %json {"type": "object"}'}
    text = "<|channel|>final<|message|>" * (name == "gpt_oss") + LLAMA
    assert template.accepts(format.reply(ReplySpec(tools=TOOLS, **spec)).grammar, text)
    assert read(name, text, **spec) == Reply(content=LLAMA)


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "glm45"])
def test_an_enforced_call_streams_as_it_is_generated(name):
    format = bundled(name)[1]
    text = format.write([ToolCall("f", {"x": 'a "b" CUT'})]).partition("CUT")[0]
    parts = format.reply(ReplySpec(tools=TOOLS, forced=True)).parser().push(text)
    assert "".join(part.text for part in parts) == 'f{"x": "a \\"b\\" '


def test_a_json_call_is_sent_once_it_is_closed():
    parser = bundled("hermes")[1].reply(ReplySpec(tools=TOOLS)).parser()
    assert not parser.push(f"<tool_call>{JSON}</tool")
    assert parser.push("_call>") == [("call", "f"), ("arguments", '{"x": "y"}')]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [STRING, {"type": "null"}]}, "None", None),
        ({"anyOf": [STRING, {"type": "null"}]}, "1", "1"),
        ({"$ref": "#/$defs/digit"}, "1", "1"),
        ({"anyOf": [{"$ref": "#/properties/x"}, STRING]}, "1", "1"),
        ({"oneOf": [{"type": "integer", "minimum": 5}, STRING]}, "1", "1"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"type": ["array", "string"]}, '["a"]', ["a"]),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": 5}, "[1]", [1]),
        (STRING, '"a"', '"a"'),
    ],
)
def test_a_tagged_value_gets_a_type_that_its_schema_allows(schema, text, value):
    tools = [Tool("f", {"properties": {"x": schema}, "$defs": {"digit": {"enum": ["1"]}}})]
    assert repr(read("qwen3_coder", xml(text), tools=tools)) == repr(
        calls(ToolCall("f", {"x": value}))
    )


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "gemma4", "lfm25"])
@given(data=st.data())
def test_any_text_reads_the_same_in_pieces_and_only_calls_are_taken_from_it(name, data):
    template, format = bundled(name)
    call = format.write([F])
    bits = [call, call[:20], call[20:], call[:-9], "a", " ", "\n", *call.split()]
    pieces = data.draw(st.lists(st.sampled_from([*bits, *template.added_tokens]), max_size=8))
    reply = format.reply(ReplySpec(tools=TOOLS, begun="So"))
    found = read_reply(reply, "".join(pieces))
    assert found == read_reply(reply, pieces) == read_reply(reply, ["".join(pieces)])
    assert found.calls or found.content == "".join(pieces)


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_model_that_repeats_itself_does_not_stall_the_server(name):
    format = bundled(name)[1]
    call = format.write([BOTH])
    for piece in call, call[: len(call) // 2], call[:-1], call.replace("y", "'\"")[:-14], " ":
        reply = format.reply(ReplySpec(tools=TOOLS))
        with cProfile.Profile() as profile:
            read_reply(reply, [call[: len(call) // 2], *[piece] * (50_000 // len(call))])
        assert pstats.Stats(profile).total_calls < 3_000_000, piece  # About a second's worth.


def test_flags_override_the_template():
    format = bundled("hermes", tool_call_parser="glm47", reasoning_parser="none")[1]
    reply = format.reply(ReplySpec(tools=TOOLS))
    assert read_reply(reply, f"<think><tool_call>{GLM}</tool_call>") == calls(F, content="<think>")
    assert "[CALL_ID]" in bundled("mistral", tool_call_parser="mistral")[1].write([F])
    with pytest.raises(ConfigError, match=r"--tool-call-parser hermez is not one of .* hermes\?"):
        bundled("hermes", tool_call_parser="hermez")
    with pytest.raises(ConfigError, match="--reasoning-parser x is not one of"):
        bundled("hermes", reasoning_parser="x")


def test_a_template_that_only_lists_tools_is_known_by_its_list():
    format = bundled("<|tool_list_start|>{{ tools }}{{ messages }}")[1]
    assert format.native
    assert format.write([F]) == "<|tool_call_start|>[f(x='y')]<|tool_call_end|>"
