"""Settings that must not be ignored, and what users of other servers send."""

import json
import math
import re
import shutil
from itertools import pairwise

import jsonschema
import pytest

from hookspecs.testing import wait_until
from support import events
from support.oracle import edit_config

START, EOS, A, B, KNOWN, PADDED = 1, 2, 67, 68, 259, 320
HELLO = [{"role": "user", "content": "a"}]
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(serve, tiny_checkpoint, tmp_path_factory):
    """Its vocabulary is padded, and its config holds what only Python's JSON can."""
    folder = shutil.copytree(tiny_checkpoint(vocab_size=PADDED), tmp_path_factory.mktemp("a") / "m")
    edit_config(folder, time_step_limit=[0, math.inf])
    return serve("--threads=1", "--max-model-len=512", model=folder)


def choice(server, prompt="abc", **fields):
    return server.complete(prompt, **{"seed": 0, "return_token_ids": True} | fields)["choices"][0]


def refusal(server, route="/v1/completions", **fields):
    return server.http.post(route, json={"prompt": "abc"} | fields).json()["error"]


@pytest.mark.parametrize("skip", [True, False])
def test_a_stop_string_may_be_a_special_token(server, skip):
    fields = {"logit_bias": {START: 100}, "skip_special_tokens": skip, "stop": ["<|im_start|>"]}
    found = choice(server, **fields)
    assert (found["text"], found["stop_reason"]) == ("", "<|im_start|>")
    assert found["token_ids"] == [START]


def test_a_stop_string_may_hold_text_around_a_special_token(server):
    in_turn = {"logit_bias": {A: 100, START: 90, B: 80}, "bad_words_ids": [[A, A], [START, A]]}
    in_turn["bad_words_ids"].append([START, START])
    assert choice(server, **in_turn, max_tokens=4)["text"] == "aba"
    found = choice(server, **in_turn, stop="<|im_start|>b")
    assert (found["text"], found["token_ids"]) == ("a", [A, START, B])


def test_the_stop_string_is_kept_on_request(server):
    fields = {"logit_bias": {A: 100}, "stop": "aa", "include_stop_str_in_output": True}
    assert choice(server, **fields)["text"] == "aa"


@pytest.mark.parametrize("temperature", [0, 100])
def test_ids_that_the_tokenizer_lacks_are_never_sampled(server, temperature):
    fields = {"logit_bias": {PADDED - 1: 100}, "max_tokens": 100, "ignore_eos": True}
    assert max(choice(server, temperature=temperature, **fields)["token_ids"]) < KNOWN


def test_processed_logprobs_are_those_of_the_distribution_that_is_sampled(server):
    def top(**fields):
        found = choice(server, max_tokens=1, logprobs=20, return_tokens_as_token_ids=True, **fields)
        return found["logprobs"]["top_logprobs"][0]

    known = [pair for pair in top().items() if int(pair[0].partition(":")[2]) < KNOWN]
    weights = {name: math.exp(value / 0.5) for name, value in known[:3]}
    expected = {name: math.log(one / sum(weights.values())) for name, one in weights.items()}
    processed = top(logprobs_mode="processed_logprobs", temperature=0.5, top_k=3)
    assert processed == pytest.approx(expected, abs=1e-4)
    assert "use 'processed_logprobs' or" in refusal(server, logprobs_mode="raw_logits")["message"]


@pytest.mark.parametrize(
    ("alias", "name", "value"),
    [
        ("repeat_penalty", "repetition_penalty", 0.1),
        ("n_predict", "max_tokens", 3),
        ("max_new_tokens", "max_tokens", 3),
    ],
)
def test_another_server_s_spelling_has_the_same_effect(server, alias, name, value):
    assert choice(server, **{alias: value}) == choice(server, **{name: value}) != choice(server)
    assert refusal(server, **{alias: "x"})["param"] == alias
    assert "the two differ" in refusal(server, **{alias: value, name: 2})["message"]


@pytest.mark.parametrize(
    ("name", "off", "on"), [("typical_p", 1, 0.5), ("truncation_side", "left", "right")]
)
def test_what_the_host_lacks_is_refused_unless_it_is_off(server, name, off, on):
    assert choice(server, **{name: off}) == choice(server)
    assert refusal(server, **{name: on}, stream=True)["param"] == name


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": "a"}),
        (CHAT, {"messages": HELLO}),
        ("/v1/responses", {"input": "a"}),
    ],
)
def test_unicode_s_line_breaks_do_not_split_an_event(server, route, body):
    text = "\x85\u2028\u2029"
    body = body | {"guided_choice": [text], "stream": True}
    with server.http.stream("POST", route, json=body) as reply:
        found = json.dumps([*events(reply.iter_lines())], ensure_ascii=False)
    assert set(text) <= set(found)


def test_a_prompt_is_truncated_from_the_left(server):
    assert choice(server, "xxabc", truncate_prompt_tokens=3) == choice(server, "abc")
    kept = choice(server, "a" * 10**6 + "b", truncate_prompt_tokens=-1, max_tokens=12)
    assert kept["prompt_token_ids"] == [A] * 499 + [B]
    body = {"messages": HELLO, "truncate_prompt_tokens": 4, "max_tokens": 1}
    assert server.http.post(CHAT, json=body).json()["usage"]["prompt_tokens"] == 4
    assert refusal(server, truncate_prompt_tokens=0)["param"] == "truncate_prompt_tokens"


def test_only_allowed_tokens_are_sampled_and_no_bad_word_is_completed(server):
    fields = {"allowed_token_ids": [A, B], "temperature": 100, "max_tokens": 60}
    assert {*pairwise(choice(server, **fields)["text"])} == {*pairwise("aabba")}
    assert {*pairwise(choice(server, **fields, bad_words=["aa"])["text"])} == {*pairwise("abba")}
    assert "no token is left" in refusal(server, **fields, bad_words=["a", "b"])["message"]
    assert refusal(server, allowed_token_ids=[PADDED])["param"] == "allowed_token_ids"
    assert refusal(server, bad_words=["x" * 65])["param"] == "bad_words"


def test_a_constraint_works_with_min_tokens_and_continues_a_message(server):
    eager = {"guided_regex": "a+", "logit_bias": {EOS: 100}}
    assert [choice(server, **eager, min_tokens=n)["text"] for n in (0, 4)] == ["a", "aaaa"]
    body = {"messages": [*HELLO, {"role": "assistant", "content": "It is"}], "guided_choice": ["!"]}
    body |= {"continue_final_message": True, "add_generation_prompt": False}
    assert server.http.post(CHAT, json=body).json()["choices"][0]["message"]["content"] == "!"


def test_a_refused_one_of_says_what_to_write(server):
    schema = {"oneOf": [{"type": "string"}, {"type": "string", "maxLength": 3}]}
    message = refusal(server, guided_json=schema)["message"]
    assert "write anyOf" in message and "enable" not in message.lower()


def test_the_tokenizer_is_described_for_lm_eval(server):
    info = server.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["model_max_length"]) == ("<|im_end|>", 512)
    assert "add_generation_prompt" in info["chat_template"]


TOOL = {"type": "function", "function": {"name": "f"}}
FULL = {"max_tokens": 40, "return_token_ids": True, "prompt_logprobs": 1}
FULL |= {"stream_options": {"include_usage": True}}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": "ab", "logprobs": 2, "echo": True} | FULL),
        (CHAT, {"messages": HELLO, "logprobs": True, "top_logprobs": 1} | FULL),
        (CHAT, {"messages": HELLO, "tools": [TOOL], "tool_choice": "required", "max_tokens": 99}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 16}),
        ("/tokenize", {"prompt": "a", "return_token_strs": True}),
        ("/detokenize", {"tokens": [A]}),
        ("/v1/models", None),
        ("/tokenizer_info", None),
    ],
)
def test_replies_fit_their_schemas(server, route, body):
    method = "post" if body else "get"
    described = server.http.get("/openapi.json").json()["paths"][route][method]["responses"]

    def check(reply, status="200", kind="application/json"):
        schema = described[status]["content"][kind]["schema"]
        assert schema["required"]
        jsonschema.validate(reply, schema)

    check(server.http.request(method, route, json=body).raise_for_status().json())
    if body:
        check(server.http.post(route, json={}).json(), "default")
    if "text/event-stream" in described["200"]["content"]:
        stream = server.http.post(route, json=body | {"stream": True}).raise_for_status()
        for event in events(stream.iter_lines()):
            check(event, kind="text/event-stream")


def test_an_operator_sees_who_was_refused_and_why(server):
    before = server.metric("request_errors_total", status="400")
    server.http.post("/v1/completions", json={"prompt": "a", "n": 0}, headers={"x-request-id": "i"})
    line = wait_until(lambda: re.search(".*Request i: .*\n", server.log))[0]
    assert re.match(r"\d{4}-\d\d-\d\dT.* 400 in .*, from 127.0.0.1: .n: Expected", line)
    assert server.metric("request_errors_total", status="400") == before + 1
    queued = server.metric("request_queue_time_seconds_count")
    server.complete("a", n=2)
    assert server.metric("request_queue_time_seconds_count") == queued + 2
