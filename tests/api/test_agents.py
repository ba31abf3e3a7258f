"""Tools, reasoning and responses through the real client. A plugin scripts what the model says."""

import json

import jsonschema
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from host import LLM
from host.frontend.tokenizer import Tokenizer
from support import events
from support.reasoner import CITY, FUNCTIONS, TOOLS, build_reasoner, call

QUESTION = [{"role": "user", "content": "Q"}]
FLAT_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
SCRIPT = "<think>\nhm\n</think>\n\nSure.\n" + call("weather", '{"city": "Å"}') + call("time", "{}")
CALLS = [("weather", '{"city": "Å"}'), ("time", "{}")]


@pytest.fixture(scope="module")
def server(serve, samples, tiny_checkpoint, tmp_path_factory):
    folder = build_reasoner(tiny_checkpoint, tmp_path_factory.mktemp("reasoner"))
    flags = "--plugins", "scripted", "--served-model-name", "m", "--response-store-mb", "1"
    return serve(*flags, "--threads", "1", model=folder)


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0)


@pytest.fixture
def saying(server):
    return lambda text: {
        "say": server.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    }


def calls_of(choice):
    return [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]


def test_a_chat_reply_is_split_whole_and_streamed(client, saying):
    asked = {"model": "m", "messages": QUESTION, "tools": TOOLS, "n": 2, "stop": ["hm", "city"]}
    whole = client.chat.completions.create(**asked, extra_body=saying(SCRIPT))
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**asked, extra_body=saying(SCRIPT), stream=True):
        state.handle_chunk(chunk)
    choices = [*whole.choices, *state.get_final_completion().choices]
    for choice in choices:
        message = choice.message
        assert (message.reasoning, message.reasoning_content, message.content) == (
            "hm",
            "hm",
            "Sure.",
        )
        assert (calls_of(choice), choice.finish_reason) == (CALLS, "tool_calls")
    assert len({call.id for choice in choices for call in choice.message.tool_calls}) == 8
    assert whole.usage.completion_tokens_details.reasoning_tokens == 2 * 6


def test_only_what_was_asked_for_is_read_as_markup(client, saying):
    def answer(text, **fields):
        body = saying(text) | fields
        [choice] = client.chat.completions.create(
            model="m", messages=QUESTION, extra_body=body
        ).choices
        return (
            getattr(choice.message, "reasoning", None),
            choice.message.content,
            choice.finish_reason,
        )

    text = call("time", "{}")
    assert answer(text) == answer(text, tools=TOOLS, tool_choice="none") == (None, text, "stop")
    assert answer(text, tools=TOOLS) == (None, None, "tool_calls")
    assert answer("a</think>b", chat_template_kwargs={"eager": True}) == ("a", "b", "stop")
    assert answer(SCRIPT, tools=TOOLS, stop="re") == ("hm", "Su", "stop")
    reply = client.completions.create(model="m", prompt="Q", extra_body=saying("<think>a" + text))
    assert reply.choices[0].text == "a" + text


@pytest.mark.parametrize("stream", [False, True])
def test_a_random_model_s_forced_calls_fit(client, stream):
    named = {"type": "function", "function": {"name": "weather"}}
    asked = {"model": "m", "messages": QUESTION, "tools": TOOLS, "tool_choice": named, "n": 8}
    asked |= {"reasoning_effort": "none", "seed": 0, "stop": '"'}
    reply = client.chat.completions.create(**asked, stream=stream)
    if stream:
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in reply:
            state.handle_chunk(chunk)
        reply = state.get_final_completion()
    for choice in reply.choices:
        [(name, arguments)] = calls_of(choice)
        assert (name, choice.finish_reason) == ("weather", "tool_calls")
        jsonschema.validate(json.loads(arguments), CITY)


def test_a_call_that_is_cut_short_says_so(client):
    asked = {"tools": TOOLS, "tool_choice": "required", "reasoning_effort": "none"}
    [choice] = client.chat.completions.create(
        model="m", messages=QUESTION, max_tokens=5, **asked
    ).choices
    assert (choice.finish_reason, choice.message.content, calls_of(choice)) == ("length", "", [])


def test_flags_choose_the_formats_that_a_server_enforces_and_reads(tiny_checkpoint):
    with LLM(tiny_checkpoint(), tool_call_parser="gemma4", threads=1) as llm:
        named = {"type": "function", "function": {"name": "weather"}}
        [result] = llm.chat(QUESTION, tools=TOOLS, tool_choice=named, n=8, seed=0, max_tokens=200)
    assert len(result.outputs) == 8
    tokenizer = Tokenizer(tiny_checkpoint())
    for output in result.outputs:
        assert "<|tool_call>call:weather{city:" in tokenizer.decode(output.token_ids)
        [call] = output.tool_calls
        jsonschema.validate(json.loads(call["function"]["arguments"]), CITY)


def without_ids(response):
    return [
        item.model_dump(exclude={"id", "call_id"}, exclude_none=True) for item in response.output
    ]


def test_a_response_s_events_have_the_client_s_types_and_add_up(server, saying):
    body = {"input": "Q", "tools": FLAT_TOOLS, "metadata": {"a": "b"}, **saying(SCRIPT)}
    whole = Response.model_validate(server.http.post("/v1/responses", json=body).json())
    thought, message, *calls = whole.output
    assert (thought.content[0].text, message.content[0].text) == ("hm", "Sure.")
    assert [(call.name, call.arguments) for call in calls] == CALLS
    assert (whole.status, whole.metadata) == ("completed", {"a": "b"})

    lines = server.http.post("/v1/responses", json=body | {"stream": True}).text.splitlines()
    seen = [TypeAdapter(ResponseStreamEvent).validate_python(event) for event in events(lines)]
    assert [f"event: {event.type}" for event in seen] == lines[::3]
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    assert without_ids(seen[-1].response) == without_ids(whole)
    done = [event.item for event in seen if event.type == "response.output_item.done"]
    assert done == seen[-1].response.output
    texts = [
        "".join(e.delta for e in seen if e.type.endswith("delta") and e.item_id == item.id)
        for item in done
    ]
    assert texts == ["hm", "Sure.", '{"city": "Å"}', "{}"]


def test_a_stored_response_continues_as_its_items_and_as_a_chat_would(client, saying):
    asked = {"model": "m", "tools": FLAT_TOOLS}
    first = client.responses.create(
        **asked, input="Q", instructions="gone", extra_body=saying(SCRIPT)
    )
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "ok"}
        for call in first.output[2:]
    ]
    rest = {"temperature": 0, "max_output_tokens": 20, "instructions": "S", **asked}
    chained = client.responses.create(previous_response_id=first.id, input=results, **rest)
    resent = client.responses.create(input=[*QUESTION, *first.output, *results], **rest)
    message = (
        client.chat.completions.create(
            model="m", messages=QUESTION, tools=TOOLS, extra_body=saying(SCRIPT)
        )
        .choices[0]
        .message
    )
    turns = [{"role": "system", "content": "S"}, *QUESTION, message]
    turns += [{"role": "tool", "tool_call_id": c.id, "content": "ok"} for c in message.tool_calls]
    chat = client.chat.completions.create(
        model="m", messages=turns, tools=TOOLS, temperature=0, max_tokens=20
    )
    assert chained.usage.input_tokens == resent.usage.input_tokens == chat.usage.prompt_tokens
    assert chained.output_text == resent.output_text == chat.choices[0].message.content != ""


def test_a_reference_stands_for_a_stored_item(client, saying):
    def prompt_tokens(items):
        asked = {"model": "m", "tools": FLAT_TOOLS, "max_output_tokens": 1}
        return client.responses.create(input=[*QUESTION, *items], **asked).usage.input_tokens

    first = client.responses.create(
        model="m", input="Q", tools=FLAT_TOOLS, extra_body=saying(SCRIPT)
    )
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    del references[0]["type"]
    assert prompt_tokens(references) == prompt_tokens(first.output) > prompt_tokens(references[1:])
    with pytest.raises(openai.BadRequestError, match="refers to over 1 MiB"):
        prompt_tokens([{"id": first.output[1].id}] * 8000)
    client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError, match=f"no item '{first.output[0].id}' is stored"):
        prompt_tokens(references)


def test_an_overflow_has_the_words_and_the_code_that_clients_look_for(client):
    long = [{"role": "user", "content": "a" * 5000}]
    for create in (
        lambda: client.chat.completions.create(model="m", messages=long),
        lambda: client.chat.completions.create(model="m", messages=QUESTION, max_tokens=5000),
        lambda: client.completions.create(model="m", prompt="a" * 5000),
        lambda: client.responses.create(model="m", input=long, stream=True),
    ):
        with pytest.raises(openai.BadRequestError, match="this model's maximum context") as refusal:
            create()
        assert refusal.value.code == "context_length_exceeded"


def test_the_store_keeps_the_latest_and_only_what_it_may(client):
    def create(**fields):
        return client.responses.create(model="m", input="Q", max_output_tokens=1, **fields)

    unstored, deleted = create(store=False), create()
    client.responses.delete(deleted.id)
    oldest, *latest = (create(metadata={"padding": "x" * 300_000}) for _ in range(4))
    assert [client.responses.retrieve(one.id) for one in latest] == latest
    for gone in unstored, deleted, oldest:
        with pytest.raises(openai.NotFoundError, match=gone.id):
            create(previous_response_id=gone.id)


def test_a_response_that_fails_midway_says_so(client):
    *_, last = client.responses.create(
        model="m", input="Q", stream=True, extra_body={"say": [9] * 9 + [-1]}
    )
    assert (last.type, last.response.error.message) == ("response.failed", "the script broke off")


UNENFORCEABLE = {"type": "object", "not": {"required": ["a"]}}
BAD_RESPONSES = [
    ("input", None),
    ("input", []),
    ("input", "a" * 5000),
    ("input", [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]),
    ("input", [{"type": "item_reference"}]),
    ("tools", [{"type": "functon", "name": "f"}]),
    ("tool_choice", {"type": "web_search"}),
    ("tools", [{"type": "function", "name": "f", "strict": True, "parameters": UNENFORCEABLE}]),
    ("tool_choice", {"type": "function", "name": "f"}),
    ("text", {"format": {"type": "json_schema", "name": "a", "schema": UNENFORCEABLE}}),
    ("text", {"type": "json_object"}),
    ("reasoning_effort", "none"),
    ("add_generation_prompt", False),
    ("reasoning", {"efort": "low"}),
    ("include", ["message.output_text.logprobs"]),
    ("truncation", "auto"),
    ("background", True),
    ("conversation", "c"),
    ("prompt", {"id": "p"}),
    ("top_logprobs", 2),
    ("n", 2),
]


@pytest.mark.parametrize(("field", "value"), BAD_RESPONSES, ids=lambda value: str(value)[:20])
def test_what_a_response_cannot_honour_is_refused(server, field, value):
    response = server.http.post("/v1/responses", json={"input": "Q", "stream": True, field: value})
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)


def test_a_schema_that_need_not_be_enforced_is_not_refused(client):
    tools = [{"type": "function", "name": "f", "parameters": UNENFORCEABLE}]
    reply = client.responses.create(
        model="m", input="Q", tools=tools, parallel_tool_calls=False, max_output_tokens=1
    )
    assert reply.status == "incomplete"
