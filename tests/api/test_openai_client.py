"""The real model, the real server and the real client."""

import json
import math
from typing import Literal

import openai
import pydantic
import pytest

from support import REAL_MODEL, run_host

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = {"model": REAL_MODEL, "prompt": "one, two, three, four,", "temperature": 0}


@pytest.fixture(scope="module")
def server(serve):
    return serve("--api-key", "sesame", model=REAL_MODEL)


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="sesame", max_retries=0)


@pytest.fixture(autouse=True)
def _an_ordinary_request_works_afterwards(client):
    yield
    assert client.completions.create(**COUNTING, max_tokens=1).choices[0].text == " five"


def test_the_native_kernels_serve_by_default(server):
    assert "with ops native" in server.log


def test_models(client):
    assert [model.id for model in client.models.list()] == [REAL_MODEL]
    assert client.models.retrieve(REAL_MODEL).max_model_len == 8192
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="gpt-4", prompt="a")


def test_chat_whole_and_streamed(client):
    asked = {"model": REAL_MODEL, "messages": QUESTION, "temperature": 0}
    reply = client.chat.completions.create(**asked)
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == (
        "The capital of France is Paris.",
        "stop",
    )

    options = {"include_usage": True}
    *chunks, last = client.chat.completions.create(**asked, stream=True, stream_options=options)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "stop",
    )
    assert last.choices == []
    assert (last.usage.total_tokens, last.usage.completion_tokens) == (reply.usage.total_tokens, 8)
    assert last.usage.prompt_tokens_details.cached_tokens == 32

    with client.chat.completions.stream(**asked) as stream:
        assert stream.get_final_completion().choices[0].message.content == choice.message.content


def test_chat_logprobs(client):
    reply = client.chat.completions.create(
        model=REAL_MODEL,
        messages=QUESTION,
        temperature=0.01,
        top_p=0.3,
        logprobs=True,
        top_logprobs=5,
    )
    *content, end = reply.choices[0].logprobs.content
    assert (
        bytes(b for item in content for b in item.bytes).decode()
        == reply.choices[0].message.content
    )
    assert end.token == "<|im_end|>"
    for item in content:
        assert len(item.top_logprobs) == 5
        assert (item.token, item.logprob) == (
            item.top_logprobs[0].token,
            item.top_logprobs[0].logprob,
        )
        assert 0 < sum(math.exp(top.logprob) for top in item.top_logprobs) <= 1.00001


def test_a_stop_string_that_spans_tokens(client):
    whole = client.completions.create(**COUNTING).choices[0]
    assert (whole.text[:18], whole.finish_reason) == (" five, six, seven,", "length")
    stopped = client.completions.create(**COUNTING, stop="x, sev").choices[0]
    assert (stopped.text, stopped.finish_reason) == (" five, si", "stop")
    chunks = client.completions.create(**COUNTING, stop=["never", "x, sev"], stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == " five, si"


def test_echo_scores_a_prompt(client):
    reply = client.completions.create(**COUNTING, echo=True, logprobs=1, max_tokens=0)
    [choice] = reply.choices
    odds = choice.logprobs
    assert "".join(odds.tokens) == choice.text == COUNTING["prompt"]
    assert odds.text_offset == [0, 3, 4, 8, 9, 15, 16, 21]
    assert odds.token_logprobs[0] is None
    assert all(value < 0 for value in odds.token_logprobs[1:])
    assert reply.usage.completion_tokens == 0


def test_no_character_is_split_in_a_stream(client):
    text = "👩‍🔬 你好 🦄"
    chunks = list(
        client.completions.create(**COUNTING, stream=True, extra_body={"guided_choice": [text]})
    )
    pieces = [chunk.choices[0].text for chunk in chunks]
    assert "".join(pieces) == text
    assert "" in pieces


class Capital(pydantic.BaseModel):
    city: str
    continent: Literal["Asia", "Europe"]


def test_parse_whole_and_streamed(client):
    asked, paris = (
        {"model": REAL_MODEL, "temperature": 0},
        Capital(city="Paris", continent="Europe"),
    )
    chat = {"messages": QUESTION, "response_format": Capital, "max_tokens": 40, **asked}
    assert client.chat.completions.parse(**chat).choices[0].message.parsed == paris
    with client.chat.completions.stream(**chat) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == paris
    assert (
        client.responses.parse(input=QUESTION, text_format=Capital, **asked).output_parsed == paris
    )


def test_json_object(client):
    messages = [{"role": "user", "content": 'Reply with {"ok": true}'}]
    asked = {"response_format": {"type": "json_object"}, "temperature": 0, "max_tokens": 60}
    [choice] = client.chat.completions.create(model=REAL_MODEL, messages=messages, **asked).choices
    assert json.loads(choice.message.content)["ok"] is True


class Weather(pydantic.BaseModel):
    """The weather in a city."""

    city: str


def test_a_tool_loop_though_the_template_has_no_tools(client):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    asked = {"model": REAL_MODEL, "temperature": 0, "max_tokens": 40}
    asked["tools"] = [openai.pydantic_function_tool(Weather)]
    with client.chat.completions.stream(messages=messages, tool_choice="required", **asked) as s:
        [choice] = s.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments) == (
        "tool_calls",
        Weather(city="Oslo"),
    )
    messages += choice.message, {"role": "tool", "tool_call_id": call.id, "content": "17 degrees"}
    reply = client.chat.completions.create(messages=messages, **asked)
    assert "17" in reply.choices[0].message.content


def test_responses_stream_and_remember(client):
    asked = {"model": REAL_MODEL, "temperature": 0, "max_output_tokens": 40}
    with client.responses.stream(input=QUESTION, **asked) as stream:
        text = "".join(event.delta for event in stream if event.type.endswith("text.delta"))
        first = stream.get_final_response()
    assert (first.status, first.output_text, text) == (
        "completed",
        text,
        "The capital of France is Paris.",
    )
    second = client.responses.create(input="And of Italy?", previous_response_id=first.id, **asked)
    assert "Rome" in second.output_text


def test_a_response_that_its_limit_cuts_is_incomplete(client):
    asked = {"model": REAL_MODEL, "input": QUESTION, "temperature": 0, "max_output_tokens": 2}
    with client.responses.stream(**asked) as stream:
        *_, last = stream
    assert last.type == "response.incomplete"
    for response in last.response, client.responses.create(**asked):
        assert (response.status, response.output_text) == ("incomplete", "The capital")
        assert response.incomplete_details.reason == "max_output_tokens"


def test_a_wrong_key_is_refused(client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="sesam").models.list()


def test_host_chat_remembers_the_conversation(server):
    lines = "My name is Zora.\n\nWhat is my name?\n"
    before = server.metric("request_success_total")
    flags = ["--url", server.url, "--temperature", "0", "--max-tokens", "30"]
    result = run_host("chat", *flags, "--api-key", "sesame", input=lines)
    assert "Zora" in result.stdout.splitlines()[-1]
    assert server.metric("request_success_total") == before + 2
    assert "401" in run_host("chat", *flags, input=lines).stderr
