"""The real model, the real server and the real client."""

import math

import openai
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
