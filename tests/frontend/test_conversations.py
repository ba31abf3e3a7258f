"""Conversations as clients send them reach the prompt whole, whatever the template's demands."""

import re
from functools import cache
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hookspecs.validation import convert
from host.frontend.conversation import Chat
from host.frontend.template_file import use_template
from host.frontend.tokenizer import Tokenizer
from support.reasoner import TOOLS, renderer_of

LOOP = """
{%- if tools %}{% for tool in tools %}LIST{% endfor %}{% endif %}
{%- set ns = namespace(turns=0) %}
{%- for m in messages %}GUARD{% if SHOWN %}<{{ m.role }}>{{ m.content if TEXT }}
{%- for c in (m.tool_calls or [])SOME %}CALL{% endfor %}{% endif %}{% endfor %}"""
USUAL = {
    "LIST": "{{ tool.function.name }}",
    "GUARD": "",
    "SHOWN": "true",
    "TEXT": "true",
    "SOME": "",
    "CALL": "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}",
}


def refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"


LATE = "m.role == 'system' and not loop.first"
TURNS = (
    "{% if m.role in ('user', 'assistant') and not m.tool_calls %}"
    + refusing("(m.role == 'user') != (ns.turns is even) or not m.content")
    + "{% set ns.turns = ns.turns + 1 %}{% endif %}"
)
IDS = refusing(
    "(m.role == 'tool' and m.tool_call_id | length != 9)"
    " or (m.tool_calls or []) | map(attribute='id') | map('length') | reject('==', 9) | list"
)
DEMANDS = {
    "none": {},
    "one system message": {"GUARD": refusing(LATE)},
    "no system message": {"SHOWN": "m.role != 'system'"},
    "turns": {"GUARD": refusing(LATE) + TURNS + refusing("m.role == 'tool'"), "CALL": ""},
    "turns and ids": {"GUARD": refusing(LATE) + TURNS + IDS, "TEXT": "not m.tool_calls"},
    "a single call": {"GUARD": refusing("m.tool_calls | length > 1"), "TEXT": "not m.tool_calls"},
    "silent drops": {
        "SHOWN": f"not ({LATE})",
        "SOME": "[:1]",
        "LIST": "{{ tool.function.name + tool.function.description }}",
    },
    "a question": {"GUARD": refusing("'user' not in messages | map(attribute='role')")},
    "tools in the first message": {"SHOWN": "not (tools and loop.first and m.tool_calls)"},
    "results beside calls": {
        "SHOWN": "m.role != 'tool' or (messages[:loop.index0] | rejectattr('role', '==', 'tool')"
        " | list or [{}])[-1].tool_calls"
    },
    "text for arguments": {
        "LIST": "",
        "CALL": "[TOOL_CALLS]{{ c.function.name + '[ARGS]' + c.function.arguments }}",
    },
}


@pytest.fixture(scope="module")
def render(tiny_checkpoint):
    @cache
    def renderer(source):
        use_template(tokenizer := Tokenizer(tiny_checkpoint()), source)
        return renderer_of(tokenizer)

    def render(demand, messages, **fields):
        parts = USUAL | DEMANDS.get(demand, {})
        source = re.sub(rf"{'|'.join(parts)}(?!S)", lambda m: parts[m[0]], LOOP)
        chat = convert({"messages": messages, **fields}, Chat)
        return chat.render(renderer(source if demand in DEMANDS else demand))

    return render


def conversation(kinds):
    """Each text and each call has a number of its own."""
    numbers, messages, ids = count(), [], []
    for kind in kinds:
        message = {"role": kind, "content": f"w{next(numbers)}w"}
        if kind == "tool":
            message["tool_call_id"] = ids.pop() if ids else "call_lost"
        elif "call" in kind:
            ids = [f"toolu_w{next(numbers)}w" for _ in range(1 + kind.endswith("s"))]
            calls = [{"name": "time", "arguments": f'{{"x": "{id[6:]}"}}'} for id in ids]
            message = {
                "role": "assistant",
                "content": message["content"] if "text" in kind else None,
                "tool_calls": [{"id": i, "function": f} for i, f in zip(ids, calls, strict=True)],
            }
        messages.append(message)
    return messages


KINDS = "system", "developer", "user", "assistant", "call", "calls", "text, calls", "tool"


@pytest.mark.parametrize("demand", DEMANDS)
@settings(max_examples=50)
@given(kinds=st.lists(st.sampled_from(KINDS), min_size=1, max_size=9))
def test_every_message_reaches_the_prompt_once(render, demand, kinds):
    messages = conversation(kinds)
    prompt = render(demand, messages, tools=TOOLS)
    assert sorted(re.findall(r"w\d+w", prompt)) == sorted({*re.findall(r"w\d+w", str(messages))})
    assert "weather" in prompt


@pytest.mark.parametrize(
    ("demand", "kinds", "prompt"),
    [
        ("none", "user assistant system user", "<user>0<assistant>1<system>2<user>3"),
        ("one system message", "user assistant system user", "<user>0<assistant>1<user>2\n\n3"),
        ("one system message", "system developer user user", "<system>0\n\n1<user>2<user>3"),
        ("silent drops", "user developer", "<user>0\n\n1"),
        ("no system message", "system user", "<user>0\n\n1"),
        ("turns", "user user", "<user>0\n\n1"),
        ("turns", "system assistant user", "<system>0<user> <assistant>1<user>2"),
        (
            "a single call",
            "user calls system tool tool",
            "<user>0<assistant>(2)<tool>6<assistant>(3)<tool>5<system>4",
        ),
        ("turns and ids", "user call tool user", "<user>0<assistant>(2)<tool>3<assistant> <user>4"),
    ],
)
def test_messages_change_only_as_the_template_needs(render, demand, kinds, prompt):
    text = render(demand, conversation(kinds.split())).replace("w", "")
    assert re.sub(r'\[TOOL_CALLS\]time\[ARGS\]{"x": "(\d)"}', r"(\1)", text) == prompt


def test_a_template_that_lists_no_tools_gets_a_note_in_its_own_format(render):
    prompt = render("text for arguments", conversation(["user"]), tools=TOOLS)
    assert "[TOOL_CALLS]<its name>[ARGS]<a JSON object>" in prompt


PICKY = "{{ messages | length }}{{ reasoning_effort }}" + refusing(
    "enable_thinking is not false and reasoning_effort | default('low') not in "
    "('low', 'medium', 'xhigh')"
)
CHANNELS = "{{ messages | length }}{{ reasoning_effort }}{# <|channel|>final<|message|> #}"


@pytest.mark.parametrize(
    ("source", "levels"),
    [
        (PICKY, ["", "low", "low", "medium", "xhigh", "xhigh", "xhigh"]),
        (CHANNELS, ["low", "low", "low", "medium", "high", "high", "high"]),
        ("{{ messages | length }}{{ 'on' if thinking }}", ["", *["on"] * 6]),
        ("{{ messages | length }}{# </think> #}", [""] * 7),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(render, source, levels):
    efforts = "none", "minimal", "low", "medium", "high", "xhigh", "max"
    asked = conversation(["user"])
    assert [render(source, asked, reasoning_effort=one)[1:] for one in efforts] == levels
