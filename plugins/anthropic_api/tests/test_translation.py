"""The chat request that a body amounts to. The host's tests/api/test_clients.py has the rest."""

import pytest

from hookhost_anthropic_api.body import read_body
from hookspecs.testing.suites import RouteSuite

QUESTION = {"role": "user", "content": "Q"}


def text(words):
    return {"type": "text", "text": words}


def chat(*messages, **fields):
    return read_body({"messages": list(messages or [QUESTION]), **fields})[1]


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, None),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}, "none"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "high"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "low"),
        ({"output_config": {"effort": "medium"}}, "medium"),
    ],
)
def test_thinking_and_effort_make_a_reasoning_effort(fields, effort):
    assert chat(**fields).fields.get("reasoning_effort") == effort


def test_a_reply_that_is_stored_block_by_block_is_one_message():
    use = {"type": "tool_use", "id": "c", "name": "f", "input": {"x": 1}}
    blocks = [{"type": "redacted_thinking", "data": "x"}, {"type": "thinking", "thinking": "hm"}]
    replies = [{"role": "assistant", "content": [block]} for block in [*blocks, text("So."), use]]
    found = chat(QUESTION, *replies)
    call = {"id": "c", "function": {"name": "f", "arguments": {"x": 1}}}
    reply = {"role": "assistant", "content": "So.", "reasoning": "hm", "tool_calls": [call]}
    assert found.messages == [QUESTION, reply]
    assert "continue_final_message" not in found.fields


def test_all_that_a_result_holds_reaches_the_model():
    blocks = [
        {"type": "tool_reference", "tool_name": "Read"},
        {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}},
        {"type": "search_result", "title": "U", "source": "S", "content": [text("C")]},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": blocks},
        {"type": "tool_result", "tool_use_id": "b", "content": "no", "is_error": True},
        {"type": "tool_result", "tool_use_id": "c"},
    ]
    found = chat({"role": "user", "content": [text("Then?"), *results]}).messages
    assert [(one["role"], one["content"]) for one in found] == [
        ("tool", "You can call Read.\nT\nD\nU\nS\nC"),
        ("tool", "Error: no"),
        ("tool", ""),
        ("user", "Then?"),
    ]


def test_only_the_system_s_billing_block_is_dropped():
    line = "x-anthropic-billing-header: 1"
    asked = {"role": "user", "content": line}
    assert chat(asked, system=[text(line)]).messages == [asked]
    assert chat(asked, system=f"{line}\nBe brief.").messages[0]["content"] == "Be brief."


def test_an_empty_last_reply_is_begun_afresh():
    found = chat(QUESTION, {"role": "assistant", "content": ""})
    assert (found.messages, "continue_final_message" in found.fields) == ([QUESTION], False)


def test_a_tool_s_examples_and_a_ban_on_parallel_calls_are_passed_on():
    tool = {"name": "f", "input_schema": {}, "input_examples": [{"x": "å"}]}
    found = chat(tools=[tool], tool_choice={"type": "any", "disable_parallel_tool_use": True})
    assert found.tools[0]["function"]["description"] == 'Examples of its input: [{"x": "å"}]'
    assert found.fields == {"tool_choice": "required", "parallel_tool_calls": False}


@pytest.mark.slow
class TestRoute(RouteSuite):
    plugin, path = "anthropic_api", "/v1/messages"

    @pytest.fixture
    def body(self):
        hinted = {"metadata": {"user_id": "u"}, "thinking": {"type": "adaptive"}, "system": "S"}
        return {"messages": [QUESTION], "max_tokens": 4, "tools": [], "stream": False, **hinted}
