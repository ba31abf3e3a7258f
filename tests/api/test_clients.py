"""What agents send and expect, on each API. The sample plugin `puppet` gives the model's words."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anthropic
import openai
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from hookspecs.testing import wait_until
from support import events
from support.reasoner import CITY, TOOLS, build_reasoner, call, play

CONTEXT = 2048
WEATHER = {"name": "weather", "input_schema": CITY}
CALLING = "<think>hm</think>Sure.\n" + call("weather", '{"city": "Å"}')
ROUND_TRIP = play(CALLING, "Sunny.")
QUESTION = [{"role": "user", "content": "Q"}]
GRAMMAR = 'start: "<" line~1..2 ">"\nline: /["a\\\\]{1,3}/ LF\n%import common.LF'
PATCH = {"type": "custom", "name": "patch"}
PATCH |= {"format": {"type": "grammar", "syntax": "lark", "definition": GRAMMAR}}


@pytest.fixture(scope="module")
def server(serve, samples, tiny_checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reasoner")
    build_reasoner(tiny_checkpoint, folder, max_position_embeddings=CONTEXT)
    flags = "--plugins=anthropic_api,puppet,scripted", "--served-model-name=m", "--api-key=key"
    limits = "--sse-keep-alive-interval=0.2", "--max-body-mb=1", "--threads=1"
    return serve(*flags, *limits, "--admin", model=folder)


@pytest.fixture(scope="module")
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="key", max_retries=0)


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0)


def user(content):
    return {"role": "user", "content": content}


def ask(claude, content="Q", max_tokens=200, **fields):
    fields = {"messages": [user(content)]} | fields
    return claude.messages.create(model="m", max_tokens=max_tokens, **fields)


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def test_the_anthropic_client_finishes_a_streamed_round_trip_on_the_first_turn_s_cache(claude):
    asked = {"model": "m", "max_tokens": 200, "tools": [WEATHER], "system": "Be brief."}
    with claude.messages.stream(messages=[user(ROUND_TRIP)], **asked) as stream:
        first = stream.get_final_message()
    thought, text, use = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("hm", "Sure.", "tool_use")
    assert (use.name, use.input, first.usage.output_tokens_details.thinking_tokens) == (
        "weather",
        {"city": "Å"},
        4,
    )

    result = {"type": "tool_result", "tool_use_id": use.id, "content": "sun"}
    messages = [user(ROUND_TRIP), {"role": "assistant", "content": first.content}, user([result])]
    with claude.messages.stream(messages=messages, **asked) as stream:
        assert "".join(stream.text_stream) == "Sunny."
        second = stream.get_final_message()
    assert second.stop_reason == "end_turn"
    assert second.usage.cache_read_input_tokens > prompt_tokens(first.usage) - 32
    del asked["max_tokens"]
    counted = claude.messages.count_tokens(messages=messages, **asked)
    assert counted.input_tokens == prompt_tokens(second.usage)


def test_the_anthropic_client_s_tool_runner_resends_what_it_left_to_a_thread(claude):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        return "sun"

    asked = {"model": "m", "max_tokens": 200, "messages": [user(ROUND_TRIP)], "tools": [weather]}
    assert claude.beta.messages.tool_runner(**asked).until_done().content[0].text == "Sunny."


def test_the_openai_client_finishes_a_streamed_round_trip_with_a_namespace(client):
    weather = {"type": "function", "name": "weather", "parameters": CITY}
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": [weather]}]
    asked = {"model": "m", "tools": [*tools, {"type": "web_search"}], "store": False}
    with client.responses.stream(input=ROUND_TRIP, **asked) as stream:
        first = stream.get_final_response()
    made = first.output[-1]
    assert (made.namespace, made.name, made.arguments) == ("sky", "weather", '{"city": "Å"}')
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "sun"}
    items = [user(ROUND_TRIP), *first.output, result]
    with client.responses.stream(input=items, **asked) as stream:
        second = stream.get_final_response()
    assert second.output_text == "Sunny."
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 32


def test_a_message_s_events_have_the_client_s_types_and_order(server):
    body = {"messages": [user(ROUND_TRIP)], "tools": [WEATHER], "max_tokens": 200}
    whole = Message.model_validate(server.http.post("/v1/messages?beta=true", json=body).json())
    assert [block.type for block in whole.content] == ["thinking", "text", "tool_use"]
    assert whole.content[0].signature and whole.content[2].input == {"city": "Å"}
    lines = server.http.post("/v1/messages", json=body | {"stream": True}).text.splitlines()
    assert [f"event: {event['type']}" for event in events(lines)] == lines[::3]
    adapter = TypeAdapter(RawMessageStreamEvent)
    seen = [adapter.validate_python(one) for one in events(lines) if one["type"] != "ping"]
    block = "content_block_start (content_block_delta )+content_block_stop "
    order = " ".join(event.type for event in seen)
    assert re.fullmatch(f"message_start ({block}){{3}}message_delta message_stop", order)
    assert seen[0].message.content == [] and seen[0].message.usage.input_tokens > 0


def test_one_conversation_gives_the_same_tokens_on_all_three_apis(server):
    arguments, sampling = {"city": "Å"}, {"seed": 3, "max_tokens": 40, "ignore_eos": True}
    function = {"name": "weather", "arguments": json.dumps(arguments)}
    chat = [
        {"role": "system", "content": "S"},
        user("Q"),
        {
            "role": "assistant",
            "content": "So.",
            "reasoning": "hm",
            "tool_calls": [{"id": "c", "function": function}],
        },
        {"role": "tool", "tool_call_id": "c", "content": "sun"},
        user("And?"),
        {"role": "system", "content": "Late."},
    ]
    items = [
        *chat[:2],
        {
            "type": "reasoning",
            "content": [{"type": "reasoning_text", "text": "hm"}],
            "encrypted_content": None,
        },
        {"role": "assistant", "content": [{"type": "output_text", "text": "So."}]},
        {"type": "function_call", "call_id": "c", **function},
        {"type": "function_call_output", "call_id": "c", "output": "sun"},
        *chat[4:],
    ]
    reply = [
        {"type": "thinking", "thinking": "hm", "signature": ""},
        {"type": "text", "text": "So."},
        {"type": "tool_use", "id": "c", "name": "weather", "input": arguments},
    ]
    result = {"type": "tool_result", "tool_use_id": "c", "content": "sun"}
    turns = [
        user("Q"),
        {"role": "assistant", "content": reply},
        user([result, {"type": "text", "text": "And?"}]),
        chat[5],
    ]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: 1", "S")]

    def post(path, **body):
        return server.http.post(path, json=body | sampling).raise_for_status().json()

    first = post("/v1/chat/completions", messages=chat, tools=TOOLS[:1])
    second = post(
        "/v1/responses", input=items, tools=[{"type": "function", **TOOLS[0]["function"]}]
    )
    third = Message.model_validate(
        post("/v1/messages", messages=turns, system=system, tools=[WEATHER])
    )
    text = first["choices"][0]["message"]["content"]
    assert text == second["output"][-1]["content"][0]["text"] == third.content[-1].text != ""
    length = first["usage"]["prompt_tokens"]
    assert length == second["usage"]["input_tokens"] == prompt_tokens(third.usage)
    cached = second["usage"]["input_tokens_details"]["cached_tokens"]
    assert cached == third.usage.cache_read_input_tokens > length - 33


def test_each_way_that_a_message_ends_has_its_reason(claude):
    stopped = ask(claude, play("one, two"), stop_sequences=["!", ", "])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "one",
        "stop_sequence",
        ", ",
    )
    assert ask(claude, play("one"), max_tokens=2).stop_reason == "max_tokens"
    full = ask(claude, "a" * (CONTEXT - 40), max_tokens=20_000, extra_body={"ignore_eos": True})
    assert full.stop_reason == "model_context_window_exceeded"
    assert prompt_tokens(full.usage) + full.usage.output_tokens == CONTEXT


def test_a_call_that_is_cut_short_keeps_its_whole_arguments(claude):
    words = play(call("weather", '{"city": "Oslo", "days": 2}'))
    asked = {"tools": [WEATHER], "tool_choice": {"type": "any"}, "thinking": {"type": "disabled"}}
    cut = ask(claude, words, max_tokens=56, **asked)
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {"city": "Oslo"})


def test_a_response_s_limit_is_clamped(client):
    asked = {"input": "a" * (CONTEXT - 40), "extra_body": {"ignore_eos": True}}
    response = client.responses.create(model="m", max_output_tokens=10**6, **asked)
    assert (response.status, response.usage.total_tokens) == ("incomplete", CONTEXT)


class Flag(BaseModel):
    on: bool


def test_a_random_model_s_forced_call_and_structured_output_fit(claude):
    asked = {"thinking": {"type": "disabled"}, "extra_body": {"seed": 0}}
    forced = ask(claude, tools=[WEATHER], tool_choice={"type": "tool", "name": "weather"}, **asked)
    assert (forced.stop_reason, len(forced.content[0].input["city"]) <= 6) == ("tool_use", True)
    parsed = claude.messages.parse(
        model="m", max_tokens=99, messages=QUESTION, output_format=Flag, **asked
    )
    assert isinstance(parsed.parsed_output, Flag)


def test_a_last_assistant_message_is_continued(claude, server):
    messages = [*QUESTION, {"role": "assistant", "content": "The"}]
    asked = {"messages": messages, "continue_final_message": True}
    expected = server.http.post("/tokenize", json=asked).json()["count"]
    assert prompt_tokens(ask(claude, messages=messages, max_tokens=1).usage) == expected


def test_an_overflow_gives_both_numbers_and_can_be_counted(claude):
    messages = [user("a" * 5000)]
    length = claude.messages.count_tokens(model="m", messages=messages).input_tokens
    with pytest.raises(anthropic.BadRequestError) as refusal:
        ask(claude, messages=messages, stream=True)
    expected = f"prompt is too long: {length} tokens > {CONTEXT} maximum"
    assert refusal.value.body["error"]["message"] == expected


IMAGE = {"type": "image", "source": {"type": "url", "url": "x"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
REFUSED = [
    ({"headers": {"Authorization": "no"}}, 401, "authentication_error", "x-api-key"),
    ({"content": b"{"}, 400, "invalid_request_error", "not a JSON object"),
    ({"content": b" " * 2**21}, 413, "request_too_large", "MiB"),
    ({"json": {"model": "other"}}, 404, "not_found_error", "'other'"),
    ({"json": {}}, 400, "invalid_request_error", "messages: this field is required"),
    *(
        ({"json": {"messages": QUESTION} | fields}, 400, "invalid_request_error", words)
        for fields, words in [
            ({"messages": [user([IMAGE])]}, "messages[0].content[0]: this model takes only text"),
            ({"tools": [{"name": "f"}]}, "tools[0]: a tool needs a name and an input_schema"),
            ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "hosted"),
            ({"compaction": {"type": "summarize"}}, "compaction is not supported"),
            ({"tools": [SEARCH, WEATHER | {"name": "a b"}]}, "tools[1].name"),
            ({"temperature": -1}, "temperature"),
            ({"parallel_tool_calls": False}, "parallel_tool_calls is not supported"),
        ]
    ),
]


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
@pytest.mark.parametrize(
    ("sent", "status", "kind", "words"), REFUSED, ids=[one[3] for one in REFUSED]
)
def test_every_error_has_anthropic_s_shape(server, path, sent, status, kind, words):
    if path.endswith("count_tokens") and words == "temperature":
        sent, words = {"json": {"messages": [{"role": "tool"}]}}, "role"  # It samples nothing.
    response = server.http.post(path, **sent)
    body = response.json()
    assert (response.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert words in body["error"]["message"]


def test_other_routes_keep_their_errors(server):
    assert server.http.post("/v1/messagesx").json()["error"]["code"] == 404


def test_a_stream_that_fails_ends_with_an_error_event(claude):
    with pytest.raises(anthropic.APIStatusError, match="the script broke off") as failure:
        list(ask(claude, stream=True, extra_body={"say": [9, -1]}))
    assert failure.value.body["error"]["type"] == "overloaded_error"


def test_hints_change_nothing_and_are_logged_once(server):
    marked = [user([{"type": "text", "text": "Q", "cache_control": {"type": "ephemeral"}}])]
    hints = {
        "/v1/messages": {
            "messages": marked,
            "tools": [SEARCH],
            "metadata": {"user_id": "u"},
            "context_management": {"edits": []},
        },
        "/v1/responses": {
            "input": "Q",
            "tools": [{"type": "file_search", "vector_store_ids": []}],
            "text": {"verbosity": "low"},
            "reasoning": {"summary": "detailed", "context": "all_turns"},
            "client_metadata": {},
        },
        "/v1/chat/completions": {"messages": QUESTION, "verbosity": "low", "service_tier": "flex"},
    }
    plain = {"max_tokens": 9, "temperature": 0}
    expected = server.http.post("/v1/chat/completions", json={"messages": QUESTION, **plain}).json()
    content = json.dumps(expected["choices"][0]["message"]["content"])
    for path, body in [*hints.items()] * 2:
        assert content in json.dumps(server.http.post(path, json=body | plain).json())
    tools = "the hosted tool web_search_20250305", "the hosted tool file_search"
    for kind in *tools, "cache_control", "text.verbosity", "verbosity", "context_management":
        assert server.log.count(f"{kind!r}, a hint") == 1


@pytest.mark.parametrize(
    ("path", "fields", "headers", "session"),
    [
        ("/v1/messages", {}, {"X-Claude-Code-Session-Id": "a"}, "a"),
        (
            "/v1/messages",
            {},
            {"X-Claude-Code-Session-Id": "a", "x-claude-code-agent-id": "b"},
            "a/b",
        ),
        ("/v1/messages", {}, {"X-Claude-Code-Session-Id": "a", "X-Session-ID": "own"}, "own"),
        ("/v1/messages", {"metadata": {"user_id": '{"x":"1","session_id":"c-1"}'}}, {}, "c-1"),
        ("/v1/messages", {"metadata": {"user_id": "user_1_account__session_d"}}, {}, "d"),
        ("/v1/responses", {"prompt_cache_key": "e"}, {}, "e"),
        ("/v1/chat/completions", {"prompt_cache_key": "f" * 300}, {}, "f" * 256),
    ],
    ids=range(7),
)
def test_a_client_s_own_id_makes_a_session(server, path, fields, headers, session):
    body = {"input": "Q"} if path == "/v1/responses" else {"messages": QUESTION}
    server.http.post(
        path, json=body | fields | {"max_tokens": 1}, headers=headers
    ).raise_for_status()
    assert server.http.delete(f"/v1/sessions/{session}").json()["deleted"]


@contextmanager
def paused(server):
    server.http.post("/pause", params={"mode": "wait"}).raise_for_status()
    try:
        yield
    finally:
        server.http.post("/resume").raise_for_status()


KEEP_ALIVES = [
    ("/v1/completions", {"prompt": "Q"}, ": keep-alive", "data: [DONE]"),
    ("/v1/chat/completions", {"messages": QUESTION}, ": keep-alive", "data: [DONE]"),
    ("/v1/responses", {"input": "Q"}, "event: response.in_progress", "event: response.incomplete"),
    ("/v1/messages", {"messages": QUESTION}, "event: ping", "event: message_stop"),
]


@pytest.mark.parametrize("constrained", [False, True], ids=["queued", "not yet accepted"])
def test_a_stream_that_waits_sends_keep_alives(server, constrained):
    """The engine accepts a constraint only between steps, so a long one delays that."""
    asked = {"stream": True, "max_tokens": 2, "ignore_eos": True}
    asked |= {"guided_regex": "a{9}"} if constrained else {}
    seen = [[] for _ in KEEP_ALIVES]

    def read(path, body, lines):
        with server.http.stream("POST", path, json=body | asked) as response:
            for line in response.iter_lines():
                lines.append(line)

    with ThreadPoolExecutor(len(seen)) as pool, server.stalled() if constrained else paused(server):
        for (path, body, _, _), lines in zip(KEEP_ALIVES, seen, strict=True):
            pool.submit(read, path, body, lines)
        for (_, _, alive, _), lines in zip(KEEP_ALIVES, seen, strict=True):
            wait_until(lambda: lines.count(alive) >= 3, 60)  # noqa: B023
    assert all(last in lines for (*_, last), lines in zip(KEEP_ALIVES, seen, strict=True))
    numbers = [event["sequence_number"] for event in events(seen[2])]
    assert numbers == list(range(len(numbers)))


def test_a_custom_tool_s_call_is_streamed_and_can_be_answered(server, client):
    words = play(call("patch", json.dumps({"input": '<"a\\\n>'})), "Done.")
    body = {"input": words, "tools": [PATCH], "stream": True}
    lines = server.http.post("/v1/responses", json=body).text.splitlines()
    seen = [TypeAdapter(ResponseStreamEvent).validate_python(event) for event in events(lines)]
    [made] = seen[-1].response.output
    deltas = [one.delta for one in seen if one.type == "response.custom_tool_call_input.delta"]
    assert (made.type, made.name) == ("custom_tool_call", "patch")
    assert made.input == "".join(deltas) == '<"a\\\n>'
    result = {"type": "custom_tool_call_output", "call_id": made.call_id, "output": "ok"}
    rest = {"previous_response_id": seen[-1].response.id, "input": [result], "tools": [PATCH]}
    assert client.responses.create(model="m", **rest).output_text == "Done."


def test_a_random_model_s_custom_call_follows_its_grammar(client):
    asked = {"tools": [PATCH], "tool_choice": {"type": "custom", "name": "patch"}}
    for seed in range(4):
        [made] = client.responses.create(
            model="m", input="Q", reasoning={"effort": "none"}, extra_body={"seed": seed}, **asked
        ).output
        assert re.fullmatch(r'<(["a\\]{1,3}\n){1,2}>', made.input)


def test_the_model_sees_a_grammar_and_not_its_pattern(server):
    function = {"name": "f", "parameters": {}, "strict_parameters": {"title": "hidden"}}
    body = {"messages": QUESTION, "tools": [{"type": "function", "function": function}]}
    shown = server.http.post("/tokenize", json=body).json()["tokens"]
    del function["strict_parameters"]
    assert shown == server.http.post("/tokenize", json=body).json()["tokens"]


def test_tools_that_the_input_adds_can_be_called(client):
    def space(name):
        return {"type": "namespace", "name": name, "tools": [{"type": "function", "name": "go"}]}

    words = play(call("tool_search", '{"query": "x"}'), call("b__go", "{}"))
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    items = [{"type": "additional_tools", "role": "developer", "tools": [space("a")]}, user(words)]
    first = client.responses.create(model="m", input=items, tools=[search])
    [made] = first.output
    assert (made.type, made.execution, made.arguments) == (
        "tool_search_call",
        "client",
        {"query": "x"},
    )
    found = {"type": "tool_search_output", "call_id": made.call_id, "tools": [*map(space, "ab")]}
    [made] = client.responses.create(model="m", input=[*items, made, found], tools=[search]).output
    assert (made.namespace, made.name) == ("b", "go")

    found["tools"] = [{"type": "function", "name": "other", "description": "x" * 200}]
    usage = client.responses.create(
        model="m", input=[*items, *first.output, found], tools=[search], max_output_tokens=1
    ).usage
    assert (
        usage.input_tokens - 200
        > usage.input_tokens_details.cached_tokens
        > first.usage.input_tokens
    )


def test_a_deferred_tool_is_described_where_it_is_found_and_keeps_the_cache(claude):
    words, search = play(call("search", "{}"), CALLING), {"name": "search", "input_schema": {}}
    first = ask(claude, words, tools=[search])
    reference = {"type": "tool_reference", "tool_name": "weather"}
    result = {"type": "tool_result", "tool_use_id": first.content[0].id, "content": [reference]}
    messages = [user(words), {"role": "assistant", "content": first.content}, user([result])]
    deferred = WEATHER | {"defer_loading": True, "description": "x" * 200}
    second = ask(claude, messages=messages, tools=[deferred, search])
    assert second.content[-1].name == "weather"
    assert second.usage.input_tokens > 200
    assert second.usage.cache_read_input_tokens > prompt_tokens(first.usage) - 32
