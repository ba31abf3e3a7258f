"""Reasoning and tool calls: in templates, in grammars, and read back from a reply's text."""

import json
import random
from copy import copy
from functools import cache
from itertools import groupby
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest

from hookspecs import ConfigError, ReplyFormat, ReplySpec, RequestError, StructuredOutputs
from hookspecs.validation import convert
from host.engine.structured.constraints import Grammars
from host.engine.structured.grammar import to_lark
from host.frontend.conversation import Chat
from host.frontend.detokenizer import Detokenizer
from host.frontend.markup import BlamedFormat
from host.frontend.prompts import Prompts
from host.frontend.tokenizer import Tokenizer
from host.plugins.errors import PluginError
from host.runtime.validate import Validator
from support.reasoner import CITY, TOOLS, VOCAB_SIZE, build_reasoner, call, renderer_of

QUESTION = {"role": "user", "content": "Q"}


def read(markup, pieces):
    reader = markup.parser()
    parts = [part for piece in pieces for part in reader.push(piece)] + reader.push("", last=True)
    runs = groupby(parts, key=lambda part: part.kind)
    return [(kind, "".join(part.text for part in run)) for kind, run in runs]


@pytest.fixture(scope="module")
def models(tiny_checkpoint, tmp_path_factory):
    """What a chat's prompt needs of a server, for a template with tools and for one without."""

    def frontend(folder):
        tokenizer = Tokenizer(folder)
        return SimpleNamespace(
            tokenizer=tokenizer,
            renderer=renderer_of(tokenizer),
            media_reader=None,
            prompts=Prompts(tokenizer, Validator(VOCAB_SIZE, 2**20), wrapped=False),
            start=cache(Grammars(tokenizer.vocabulary(), VOCAB_SIZE).start),
        )

    reasoner = build_reasoner(tiny_checkpoint, tmp_path_factory.mktemp("reasoner"))
    return {"reasoner": frontend(reasoner), "plain": frontend(tiny_checkpoint())}


def walk(model, prompt, seed):
    """Any reply that the grammar allows. Markers are likely, both as tokens and spelt out."""
    rng, tokenizer = random.Random(seed), model.tokenizer
    cursor, text = copy(model.start(to_lark(prompt.constraint))), Detokenizer(tokenizer)
    markers = [tokenizer.encode(m) for m in ("</think>", "<tool_call>", "<think>", '"', "}")]
    markers += [[t for c in m for t in tokenizer.encode(c)] for m in ("</think>", "<tool_call>")]
    wishes = []
    while not (cursor.mask.complete and rng.random() < 0.1):
        bits = np.unpackbits(np.frombuffer(cursor.mask.bits, np.uint8), bitorder="little")
        if not (wishes and bits[wishes[0]]):
            wishes = list(rng.choice(markers))
        if not bits[wishes[0]] or (len(wishes) == 1 and rng.random() < 0.3):
            wishes = [int(rng.choice(np.flatnonzero(bits)))]
        yield text.push(token := wishes.pop(0))
        if cursor.take(token, is_stop=False):
            return


STRICT = [{**tool, "function": tool["function"] | {"strict": True}} for tool in TOOLS]
NAMED = {"type": "function", "function": {"name": "weather"}}
SCHEMAS = {"weather": CITY | {"additionalProperties": False}, "time": {"const": {}}}


@pytest.mark.parametrize("name", ["reasoner", "plain"])
@pytest.mark.parametrize(
    ("fields", "regex", "counts"),
    [
        ({"tools": TOOLS, "tool_choice": "required"}, None, {"reasoner": {1, 2}, "plain": {1}}),
        ({"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}, None, {1}),
        ({"tools": TOOLS, "tool_choice": NAMED, "chat_template_kwargs": {"eager": 1}}, None, {1}),
        ({"tools": STRICT}, None, {0, 1, 2}),
        ({"tools": STRICT, "parallel_tool_calls": False}, None, {0, 1}),
        ({"tools": STRICT}, " a<tool_call", {0, 1, 2}),
        ({"chat_template_kwargs": {"eager": 1}}, "\n\nb ", {0}),
    ],
)
def test_whatever_a_grammar_allows_reads_as_what_was_asked(models, name, fields, regex, counts):
    chat = convert({"messages": [QUESTION], **fields}, Chat)
    prompt = chat.prompt(models[name], regex and StructuredOutputs(regex=regex))
    seen, thoughts = set(), 0
    for seed in range(40):
        parts = read(prompt.markup, walk(models[name], prompt, seed))
        thoughts += any(kind == "reasoning" for kind, _ in parts)
        names = [text for kind, text in parts if kind == "call"]
        arguments = [json.loads(text) for kind, text in parts if kind == "arguments"]
        for function, values in zip(names, arguments, strict=True):
            jsonschema.validate(values, SCHEMAS[function])
            assert function == "weather" or fields.get("tool_choice") != NAMED
        content = "".join(text for kind, text in parts if kind == "content")
        if regex or "tool_choice" in fields:
            assert content == ("" if names else regex)
        seen.add(min(len(names), 2))
    assert seen == (counts[name] if isinstance(counts, dict) else counts)
    assert bool(thoughts) == (name == "reasoner")


LOOP = [
    QUESTION,
    {
        "role": "assistant",
        "reasoning": "R",
        "tool_calls": [
            {"id": "1", "function": {"name": "weather", "arguments": '{"city":"Å"}'}},
            {"id": "2", "function": {"name": "time", "arguments": ""}},
        ],
    },
    {"role": "tool", "tool_call_id": "2", "content": "noon"},
    {"role": "tool", "tool_call_id": "1", "content": "rain"},
]


def test_a_template_that_knows_tools_writes_them_itself(models):
    text = convert({"messages": LOOP, "tools": TOOLS}, Chat).render(models["reasoner"].renderer)
    assert text.startswith(f"<|im_start|>tools\n{json.dumps(TOOLS)}")
    assert "<think>R</think>" + call("weather", '{"city": "Å"}') + call("time", "{}") in text
    assert "<|im_start|>tool\nrain" in text


def test_a_template_without_tools_gets_them_as_text(models):
    def render(**fields):
        return convert({"tools": TOOLS, **fields}, Chat).render(models["plain"].renderer)

    system, _, assistant, results, _ = render(messages=LOOP).split("<|im_end|>\n")
    assert all(json.dumps(tool["function"]) in system for tool in TOOLS)
    assert assistant.endswith(call("weather", '{"city": "Å"}') + "\n" + call("time", "{}"))
    assert results.startswith("<|im_start|>user\ntime returned: noon\nweather returned: rain\n\n")
    own = render(messages=[{"role": "system", "content": "S"}, QUESTION])
    assert (own.count("system"), own.index("S\n\nYou can call")) == (1, 19)
    assert "weather" not in render(messages=[QUESTION], tool_choice="none")


def test_a_template_without_a_system_role_gets_tools_in_the_first_message(
    tiny_checkpoint, tmp_path
):
    source = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    template = renderer_of(Tokenizer(build_reasoner(tiny_checkpoint, tmp_path, source)))
    text = convert({"messages": [QUESTION], "tools": TOOLS}, Chat).render(template)
    assert "weather" in text
    assert text.endswith("\n\nQ")


def test_a_strict_template_loses_nothing_of_an_agent_s_history(tiny_checkpoint, tmp_path):
    source = """{{ (messages | selectattr('role', '==', 'system') | list | last).content }}
    {%- for m in messages if m.role != 'system' %}
    {%- if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('alternate') }}{% endif %}
    {{- m.content }}{% endfor %}"""
    template = renderer_of(Tokenizer(build_reasoner(tiny_checkpoint, tmp_path, source)))
    cut = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"ci'}}]}
    messages = [{"role": "system", "content": "S1"}, {"role": "developer", "content": "S2"}, *LOOP]
    messages += {"role": "user", "content": "And then?"}, cut
    text = convert({"messages": messages, "tools": TOOLS}, Chat).render(template)
    assert text.startswith("S1\n\nS2\n\nYou can call")
    assert text.endswith("rain\n\nAnd then?" + call("f", '{"unparsed": "{\\"ci"}'))


def test_a_reply_that_the_client_began_goes_on_where_it_was(models):
    def prompt(begun, constraint=None):
        messages = [QUESTION, {"role": "assistant", "content": begun}]
        chat = convert({"messages": messages, "continue_final_message": True}, Chat)
        return chat.prompt(models["reasoner"], constraint)

    assert read(prompt("<think>a").markup, "b</think>c") == [("reasoning", "b"), ("content", "c")]
    assert read(prompt("a").markup, "<think>b") == [("content", "<think>b")]
    digits = StructuredOutputs(regex="[0-9]+")
    assert prompt("It is ", digits).constraint == digits


def test_a_forced_call_s_marker_is_no_content_and_a_bad_tool_is_named(models):
    bad = {
        "type": "function",
        "function": {"name": "odd", "parameters": {"not": {"required": ["a"]}}},
    }
    chat = convert(
        {"messages": [QUESTION], "tools": [*TOOLS, bad], "tool_choice": "required"}, Chat
    )
    prompt = chat.prompt(models["plain"], None)
    assert read(prompt.markup, "<tool") == []
    with pytest.raises(RequestError, match="the tool odd: failed to compile"):
        models["plain"].start(to_lark(prompt.constraint))


def test_a_tokenizer_s_files_may_come_from_a_windows_editor(tiny_checkpoint, tmp_path, models):
    for file in build_reasoner(tiny_checkpoint, tmp_path).glob("*.j[si]*"):
        file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    chat = convert({"messages": LOOP, "tools": TOOLS}, Chat)
    assert chat.render(renderer_of(Tokenizer(tmp_path))) == chat.render(models["reasoner"].renderer)


def test_the_most_tools_that_are_taken_can_be_enforced(models):
    tools = [
        {"type": "function", "function": {"name": f"f{n}", "parameters": CITY}} for n in range(1024)
    ]
    chat = convert({"messages": [QUESTION], "tools": tools, "tool_choice": "required"}, Chat)
    prompt = chat.prompt(models["plain"], None)
    assert [kind for kind, _ in read(prompt.markup, walk(models["plain"], prompt, 0))] == [
        "call",
        "arguments",
    ]


def test_reasoning_effort_is_passed_on_or_ignored(models):
    def render(name, effort, **variables):
        fields = {"reasoning_effort": effort, "chat_template_kwargs": variables}
        chat = convert({"messages": [QUESTION], **fields}, Chat)
        return chat.render(models[name].renderer)

    assert render("reasoner", "none").endswith("<think></think>")
    assert render("reasoner", "high").endswith("assistant\n")
    assert render("plain", "none") == render("plain", "low") == render("plain", None)
    with pytest.raises(RequestError, match="against the reasoning effort"):
        render("reasoner", "none", enable_thinking=True)


def test_a_plugin_s_faulty_format_is_named():
    class Faulty:
        native, efforts, example = True, (), ""
        reading = "content"

        def write(self, calls):
            raise KeyError("write")

        def reply(self, spec):
            return ReplyFormat(parser=lambda: self)

    format = BlamedFormat("mine", Faulty())
    with pytest.raises(PluginError, match="plugin mine failed in its chat format: KeyError"):
        format.write([])
    with pytest.raises(PluginError, match="plugin mine failed in its reply parser: AttributeError"):
        format.reply(ReplySpec()).parser().push("a")
    with pytest.raises(ConfigError, match="plugin mine: its ChatFormat needs a method write"):
        BlamedFormat("mine", object())
