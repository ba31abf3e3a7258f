"""What plugin API 1.1 adds in the API process: generating from a route, and middleware."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from hookspecs.testing import wait_until
from host import LLM

pytestmark = pytest.mark.usefixtures("samples")

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def server(samples, serve):
    limits = "--max-num-seqs=2", "--max-queued-requests=1"
    return serve("--plugins=guardrail,gateway", "--api-key=k", "--admin", *limits)


def outputs(server, path, **body):
    response = server.http.post(path, json=body).raise_for_status()
    return [json.loads(line) for line in response.content.splitlines()]


def test_generate_gives_what_the_completions_route_gives(server):
    asked = {"prompt": "Hello", "seed": 1, "logprobs": 0, "max_tokens": 9}
    [expected] = server.complete(**asked, return_token_ids=True)["choices"]
    found = outputs(server, "/generate", **asked)
    assert [token for one in found for token in one["token_ids"]] == expected["token_ids"]
    assert [one["logprobs"][0][0] for one in found] == expected["logprobs"]["token_logprobs"]


def test_generate_applies_stop_strings(server):
    *_, last = found = outputs(server, "/generate", prompt="a", logit_bias={43: 100}, stop="II")
    assert (len(found), last["finish_reason"]) == (2, "stop")


def test_chat_gives_what_the_chat_route_gives(server):
    asked = {"messages": HELLO, "seed": 1, "max_tokens": 20, "cache_salt": "chat"}
    expected = server.http.post("/v1/chat/completions", json=asked).json()
    accepted, *rest = outputs(
        server, "/chat", messages=HELLO, sampling={"seed": 1, "max_tokens": 3}, max_tokens=20
    )
    assert (accepted["parts"], accepted["usage"]["output_tokens"]) == ([], 0)
    text = "".join(text for one in rest for _, text in one["parts"])
    assert text == expected["choices"][0]["message"]["content"]
    usage = rest[-1]["usage"]
    assert usage["prompt_tokens"] == expected["usage"]["prompt_tokens"]
    assert usage["output_tokens"] == expected["usage"]["completion_tokens"]
    wait_until(lambda: ", a chat" in server.log)


def test_chat_enforces_and_parses_a_call(server):
    tool = {"type": "function", "function": {"name": "ring"}}
    found = outputs(server, "/chat", messages=HELLO, tools=[tool], tool_choice="required")
    parts = [part for one in found for part in one["parts"]]
    assert parts[0] == ["call", "ring"]
    assert json.loads("".join(text for _, text in parts[1:])) == {}


@pytest.mark.parametrize(
    ("path", "body", "status", "field"),
    [
        ("/generate", {"prompt": "a secret"}, 403, "prompt"),
        ("/chat", {"messages": [{"role": "user", "content": "a secret"}]}, 403, "messages"),
        ("/v1/responses", {"input": "a secret", "stream": True}, 403, "input"),
        ("/generate", {"prompt": "a", "n": 2}, 400, "n"),
        ("/generate", {"prompt": "a", "max_tokens": 9999}, 400, "max_tokens"),
        ("/generate", {"prompt": "a", "temperature": -1}, 400, "temperature"),
        ("/generate", {"prompt": "a", "seed": "x"}, 400, "seed"),
        ("/chat", {"messages": HELLO, "logprobs": True}, 400, "logprobs"),
        ("/chat", {"messages": HELLO, "sampling": {"logprobs": 0}}, 400, "logprobs"),
        ("/chat", {"messages": HELLO, "sampling": {"n": 2}}, 400, "n"),
        ("/chat", {"messages": [{"role": "king"}]}, 400, "messages"),
        ("/chat", {"messages": HELLO, "model": "another"}, 404, "model"),
    ],
)
def test_an_earlier_plugin_s_wrapper_and_the_host_s_checks_apply(server, path, body, status, field):
    before = server.metric("sample_refusals_total")
    reply = server.http.post(path, json=body)
    error = reply.json()["error"]
    code = "context_length_exceeded" if field == "max_tokens" else status
    assert (reply.status_code, error["code"], error["param"]) == (status, code, field)
    assert server.metric("sample_refusals_total") == before + 1


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"prompt": "a"}),
        ("/chat", {"messages": HELLO, "max_tokens": 2}),
        ("/v1/responses", {"input": "a", "max_tokens": 2}),
    ],
)
def test_the_queue_limit_applies_and_a_disconnect_frees_the_place(server, path, body):
    server.http.post("/pause")
    with ThreadPoolExecutor() as pool:
        try:
            queued = [pool.submit(server.http.post, path, json=body) for _ in range(2)]
            wait_until(lambda: server.metric("num_requests_waiting") == 2)
            with server.http.stream("POST", "/chat", json={"messages": HELLO}):
                assert server.http.post(path, json=body).status_code == 429
            wait_until(lambda: server.metric("num_requests_waiting") == 2)
            queued.append(pool.submit(server.http.post, path, json=body))
            wait_until(lambda: server.metric("num_requests_waiting") == 3 or queued[2].done())
        finally:
            server.http.post("/resume")
    assert [one.result().status_code for one in queued] == [200] * 3


def test_a_bug_in_a_reply_names_its_plugin_before_and_after_the_status(server):
    problem = "plugin gateway failed in its route: TypeError: it yielded a str"
    assert problem in server.http.get("/text").json()["error"]["message"]
    late = server.http.get("/text?late=true", headers={"x-request-id": "late"})
    assert (late.status_code, late.text) == (200, "bytes")
    wait_until(lambda: "Request late failed" in server.log and "ended by error 500" in server.log)


@pytest.mark.parametrize("stream", [True, False])
def test_a_reply_s_status_headers_and_background_tasks_apply(server, stream):
    response = server.http.get(f"/created?stream={stream}")
    assert (response.status_code, response.headers["location"], response.text) == (201, "/a", "{}")
    wait_until(lambda: f"afterwards {stream}" in server.log)


@pytest.mark.parametrize(
    ("body", "beginning"),
    [
        ({"tools": [{"type": "function", "name": "a b"}]}, "tools[0].name: "),
        ({"text": {"format": {"type": "json_object"}}, "guided_regex": "a"}, "text and guided_"),
    ],
)
def test_a_response_s_error_names_the_client_s_own_field(server, body, beginning):
    error = server.http.post("/v1/responses", json={"input": "a", **body}).json()["error"]
    assert error["message"].startswith(beginning)


def test_the_schema_of_responses_lists_the_fields_of_completions_too(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    ours, theirs = (
        paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"]["properties"]
        for path in ("/v1/responses", "/v1/completions")
    )
    assert theirs.keys() - ours.keys() == {"echo", "add_special_tokens"}


def test_middleware_nests_in_the_order_given_and_inside_the_key_check(server):
    assert server.http.get("/callers").json() == ["guardrail", "gateway"]
    assert httpx.get(f"{server.url}/version", headers={"x-caller": "banned"}).status_code == 401


@pytest.mark.parametrize(
    ("caller", "status", "message"),
    [("banned", 403, "not you"), ("buggy", 500, "plugin guardrail failed in its middleware")],
)
def test_middleware_s_errors_have_openai_s_shape(server, caller, status, message):
    response = server.http.get("/version", headers={"x-caller": caller})
    assert (response.status_code, message in response.json()["error"]["message"]) == (status, True)
    assert response.headers["x-request-id"]


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/completions", {"prompt": "a"}), ("/v1/responses", {"input": "a", "stream": True})],
)
def test_middleware_can_tell_wrappers_who_is_calling(server, path, body):
    body = body | {"max_tokens": 3, "ignore_eos": True}
    server.http.post(path, json=body, headers={"x-caller": path}).raise_for_status()
    assert server.metric("sample_used_total", caller=path) == 3


@pytest.mark.parametrize(("key", "status"), [("k", 200), ("other", 401), ("", 401)])
def test_the_key_may_come_in_x_api_key(server, key, status):
    assert httpx.get(f"{server.url}/version", headers={"x-api-key": key}).status_code == status


def test_a_plugin_without_a_policy_gets_step_reports_beside_a_listener_that_fails(server):
    before = server.metric("sample_prefill_tokens_total")
    server.complete([7] * 20, max_tokens=2, cache_salt="steps")
    assert server.metric("sample_prefill_tokens_total") == before + 20
    assert server.log.count("Plugin guardrail failed in on_step") == 1


def test_a_wrapper_may_call_the_workers_between_the_choices_of_a_call(server):
    assert len(server.complete("a", n=3, max_tokens=1, ping=True)["choices"]) == 3


def test_a_script_passes_extensions_to_plugins(tiny_checkpoint):
    with LLM(tiny_checkpoint(), plugins=["bender"], threads=1, auto_plugins=False) as llm:
        [result] = llm.generate([5], max_tokens=2, extensions={"bend": 9})
    assert result.outputs[0].token_ids == [9, 9]
