"""The routes, on a tiny model with a small cache."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from hookspecs.testing import wait_until
from support import events, random_prompt

CHAT = {"messages": [{"role": "user", "content": "hi"}]}
EOS = 2
FUNCTION = {"type": "function", "function": {"name": "f"}}


@pytest.fixture(scope="module")
def server(serve):
    return serve(
        "--kv-cache-tokens", "2048", "--served-model-name", "tiny", "--admin", "--api-key", "k"
    )


def tokens(server, prompt="abc", **fields):
    reply = server.complete(prompt, return_token_ids=True, **fields)
    return [choice["token_ids"] for choice in reply["choices"]]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


BAD_COMPLETIONS = [
    ("prompt", value)
    for value in (None, "", [""], [], [[]], 5, [1.5], [-1], [259], ["a", 3], [3] * 2048)
] + [
    ("temperature", -1),
    ("temperature", "hot"),
    ("top_p", 1.5),
    ("top_k", -2),
    ("min_p", 2),
    ("n", 0),
    ("n", 10**6),
    ("max_tokens", -1),
    ("max_tokens", 2046),
    ("max_tokens", 10**30),
    ("min_tokens", 5000),
    ("max_completion_tokens", 2046),
    ("prompt", ["a"] * 5000),
    ("seed", 2**64),
    ("priority", 2**70),
    ("stop", ""),
    ("stop", [1]),
    ("stop_token_ids", [259]),
    ("logit_bias", {"259": 1}),
    ("logit_bias", {"a": 1}),
    ("logit_bias", {"3": 101}),
    ("logprobs", 21),
    ("presence_penalty", 3),
    ("repetition_penalty", 0),
    ("stream", "yes"),
    ("stream_options", 1),
    ("model", 7),
    ("session_id", "x" * 257),
    ("suffix", "x"),
    ("best_of", 3),
    ("unheard_of", 2**64),
    ("unheard_of", nested(65)),
    ("stop", ["a"] * 257),
    ("stop", "a" * 1025),
    ("tools", [FUNCTION]),
    ("structured_outputs", {}),
    ("structured_outputs", {"regex": "a", "choice": ["a"]}),
    ("structured_outputs", {"regex": "("}),
    ("structured_outputs", {"regex": "a", "whitespace_pattern": " "}),
    ("guided_choice", []),
    ("guided_regex", "("),
]
BAD_CHATS = [
    ("messages", None),
    ("messages", []),
    ("messages", [{"role": "wizard", "content": "a"}]),
    ("messages", [{"role": "user"}]),
    ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]),
    ("messages", [{"role": "user", "content": "a" * 3000}]),
    ("top_logprobs", 2),
    ("max_completion_tokens", 2046),
    ("tools", [FUNCTION, FUNCTION]),
    ("tools", [{"type": "custom", "custom": {"name": "f"}}]),
    ("tools", [{"type": "function", "function": {"name": 'f"'}}]),
    ("tools", [{"type": "function", "function": {"name": "f", "parameters": {"type": "array"}}}]),
    ("tool_choice", "required"),
    ("tool_choice", FUNCTION),
    ("functions", [{"name": "f"}]),
    ("response_format", {"type": "xml"}),
    ("response_format", {"type": "json_schema", "json_schema": {"name": "a"}}),
    ("response_format", {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}),
    ("response_format", {"type": "json_object", "schema": {"type": "colour"}}),
    ("text", {"format": {"type": "json_object"}}),
    ("tools", [{"type": "function", "function": {"name": "f", "input_schema": {}}}]),
    ("reasoning_effort", "extreme"),
    ("echo", True),
    ("prediction", {"type": "file", "content": "a"}),
    ("max_output_tokens", 5),
] + [
    ("chat_template_kwargs", {name: "x"})
    for name in ("chat_template", "tokenize", "messages", "tools", "eos_token", "conversations")
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "field", "value"),
    [("completions", *case) for case in BAD_COMPLETIONS]
    + [("chat/completions", *c) for c in BAD_CHATS],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_field_is_named(server, route, field, value, stream):
    body = {"prompt": "abc", **CHAT, "stream": stream, field: value}
    response = server.http.post(f"/v1/{route}", json=body)
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (
        400,
        field,
        "invalid_request_error",
    )
    assert server.complete("abc", max_tokens=1)["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff",
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "top_p": NaN}',
        b'{"a":' * 10**5,
        b'{"prompt": "a", "x": [%b0]}' % (b"[]," * 10**6),
    ],
    ids=lambda body: repr(body[:20]),
)
def test_a_body_that_is_not_a_json_object(server, body):
    response = server.http.post("/v1/completions", content=body)
    assert response.status_code == 400
    assert "JSON" in response.json()["error"]["message"]


def test_a_request_that_could_never_fit_names_both_lengths(server):
    response = server.http.post("/v1/completions", json={"prompt": [3] * 2500})
    assert all(n in response.json()["error"]["message"] for n in ("2048", "2500"))
    chat = {"messages": [{"role": "user", "content": "a" * 2500}]}
    response = server.http.post("/v1/chat/completions", json=chat)
    assert all(n in response.json()["error"]["message"] for n in ("2048", "2519"))
    assert server.complete([3] * 2047, ignore_eos=True)["usage"]["total_tokens"] == 2048


def test_nulls_neutral_values_and_unknown_fields_are_accepted(server):
    fields = {"stop": None, "seed": None, "tools": [], "best_of": 1, "added_by_a_router": True}
    assert (
        server.complete("abc", model="tiny", ignore_eos=True, **fields)["usage"]["total_tokens"]
        == 19
    )


def test_fields_that_contradict_a_constraint_are_refused(server):
    body = {"prompt": "a", "guided_regex": "a+", "response_format": {"type": "json_object"}}
    error = server.http.post("/v1/completions", json=body).json()["error"]
    assert error["param"] == "response_format"


def test_what_is_too_large_to_copy_or_to_tokenize_is_refused(server):
    for route, field, body in [
        ("/v1/completions", "extra", {"extra": "x" * 2**22}),
        ("/v1/completions", "cache_salt", {"cache_salt": "x" * 2**19, "n": 128}),
        (
            "/v1/completions",
            "logprobs",
            {"prompt": ["a"] * 2, "n": 128, "logprobs": 20, "max_tokens": 2000},
        ),
        ("/tokenize", "prompt", {"prompt": "x" * (2**22 + 1)}),
    ]:
        error = server.http.post(route, json={"prompt": "a"} | body).json()["error"]
        assert (error["code"], error["param"], "limit" in error["message"]) == (400, field, True)
    assert server.complete("a", extra="x" * 2**19, n=4, max_tokens=1)


def test_cors_is_off(server):
    reply = server.http.get("/v1/models", headers={"Origin": "https://app.example"})
    assert "access-control-allow-origin" not in reply.headers


def test_unknown_routes_have_openai_s_shape(server):
    assert server.http.get("/nowhere").json()["error"]["code"] == 404
    assert server.http.get("/v1/completions").json()["error"]["code"] == 405


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/rerank", "/score"])
def test_a_server_without_a_pooler_says_what_to_run(server, path):
    error = server.http.post(path, json={"input": "a"}).json()["error"]
    assert error["code"] == 404 and "start this model with --plugins pooling" in error["message"]


def test_choices_come_in_prompt_order_with_a_seed_each(server):
    settings = {"max_tokens": 8, "ignore_eos": True}
    together = tokens(server, ["abc", [7, 8]], n=3, seed=5, **settings)
    apart = [tokens(server, p, seed=s, **settings)[0] for p in ("abc", [7, 8]) for s in (5, 6, 7)]
    assert together == apart
    assert len(set(map(tuple, together))) == 6
    usage = server.complete(["abc", [7, 8]], n=3, **settings)["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (5, 48)
    assert tokens(server, max_tokens=30, ignore_eos=True) != tokens(
        server, max_tokens=30, ignore_eos=True
    )


def test_a_stream_adds_up_to_the_whole_reply(server):
    body = {"prompt": "abc", "n": 2, "seed": 1, "max_tokens": 50, "logprobs": 2, "echo": True}
    whole = server.complete(**body)["choices"]
    with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        lines = response.read().decode().split("\n\n")
    assert lines[-2:] == ["data: [DONE]", ""]
    pieces = [event["choices"][0] for event in events(lines)]
    for choice in whole:
        own = [piece for piece in pieces if piece["index"] == choice["index"]]
        assert "".join(piece["text"] for piece in own) == choice["text"]
        for key, values in choice["logprobs"].items():
            assert [value for piece in own for value in piece["logprobs"][key]] == values


def test_what_ends_a_reply(server):
    wants_eos = {"logit_bias": {EOS: 100}, "max_tokens": 6}
    assert tokens(server, **wants_eos) == [[EOS]]
    assert tokens(server, **wants_eos, ignore_eos=True) == [[EOS] * 6]
    [late] = tokens(server, **wants_eos, min_tokens=3)
    assert late.index(EOS) == 3 == len(late) - 1

    nothing_left = {"prompt": "a", "min_tokens": 1, "stop_token_ids": list(range(259))}
    assert server.http.post("/v1/completions", json=nothing_left).status_code == 400

    [letter] = server.http.post("/tokenize", json={"prompt": "z"}).json()["tokens"]
    wants_z = {"logit_bias": {letter: 100}, "max_tokens": 6}
    for fields, expected in [
        ({}, ("zzzzzz", "length", None)),
        ({"stop_token_ids": [letter]}, ("", "stop", letter)),
        ({"stop": "zz"}, ("", "stop", "zz")),
        ({"stop": "zz", "min_tokens": 3}, ("zz", "stop", "zz")),
        ({"stop": "z!"}, ("zzzzzz", "length", None)),
    ]:
        [choice] = server.complete("abc", **wants_z, **fields)["choices"]
        assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == expected


def test_prompt_logprobs_and_tokens_as_ids(server):
    fields = {"prompt_logprobs": 0, "logprobs": 0, "return_tokens_as_token_ids": True}
    [choice] = server.complete([7, 8, 9], max_tokens=1, return_token_ids=True, **fields)["choices"]
    assert choice["logprobs"]["tokens"] == [f"token_id:{choice['token_ids'][0]}"]
    assert choice["prompt_token_ids"] == [7, 8, 9]
    assert [entry and list(entry) for entry in choice["prompt_logprobs"]] == [None, ["8"], ["9"]]


def test_tokenize_and_back(server):
    parts = [{"type": "text", "text": "hé"}, {"type": "text", "text": "ho"}]
    reply = server.http.post(
        "/tokenize", json={"messages": [{"role": "user", "content": parts}]}
    ).json()
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 2048)
    text = server.http.post("/detokenize", json={"tokens": reply["tokens"]}).json()["prompt"]
    assert text == "<|im_start|>user\nhé\nho<|im_end|>\n<|im_start|>assistant\n"
    assert server.http.post("/detokenize", json={"tokens": [259]}).status_code == 400


def test_the_prefix_cache_reports_salts_and_resets(server):
    def cached(**fields):
        usage = server.complete(random_prompt(100), max_tokens=1, **fields)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached(), cached(cache_salt="a"), cached(cache_salt="a")] == [0, 96, 0, 96]
    assert server.http.post("/reset_prefix_cache").json() == {"success": True}
    assert cached() == 0


def test_crowded_requests_equal_the_same_ones_alone(server):
    def ask(seed):
        fields = {"seed": seed, "max_tokens": 200, "ignore_eos": True, "logprobs": 1}
        return server.complete(random_prompt(150, seed or 0), **fields)["choices"]

    before = server.metric("num_preemptions_total")
    with ThreadPoolExecutor(16) as pool:
        server.http.post("/pause")  # Or early requests may end before the late ones arrive.
        try:
            replies = pool.map(ask, [None] * 4 + [*range(12)])
            wait_until(lambda: server.metric("num_requests_waiting") == 16, 60)
        finally:
            server.http.post("/resume")
        crowded = list(replies)[4:]
    assert server.metric("num_preemptions_total") > before
    assert crowded == [ask(seed) for seed in range(12)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_blocks(server, stream):
    body = json.dumps(
        {"prompt": "abc", "n": 64, "max_tokens": 2000, "ignore_eos": True, "stream": stream}
    )
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer k\r\n"
    head += f"Content-Length: {len(body)}"
    before = server.metric("request_success_total", finished_reason="abort")
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_until(
            lambda: sum(map(server.metric, ["num_requests_running", "num_requests_waiting"])) >= 64
        )
    wait_until(lambda: server.metric("kv_cache_usage_perc") == 0)
    assert server.metric("num_requests_running") == server.metric("num_requests_waiting") == 0
    assert server.metric("request_success_total", finished_reason="abort") - before >= 60


def test_metrics_count_a_request(server):
    expected = {
        "prompt_tokens_total": 3,
        "generation_tokens_total": 5,
        "prefix_cache_queries_total": 3,
        "request_success_total": 1,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 4,
        "e2e_request_latency_seconds_count": 1,
    }
    before = {name: server.metric(name) for name in expected}
    server.complete("abc", max_tokens=5, ignore_eos=True)
    assert {name: server.metric(name) - before[name] for name in expected} == expected


def test_the_key_guards_all_but_health(server):
    with httpx.Client(base_url=server.url) as stranger:
        assert stranger.get("/health").status_code == 200
        for route in "/v1/models", "/metrics", "/version", "/server_info", "/health/", "/nowhere":
            assert stranger.get(route).status_code == 401
        for header in b"Bearer", b"Bearer kk", b"Basic k", b"Bearer \xff":
            assert stranger.get("/version", headers={"Authorization": header}).status_code == 401
    assert server.http.get("/version").json()["version"]
    config = server.http.get("/server_info").json()["config"]
    assert (config["max_model_len"], "api_key" in config) == (2048, False)


def test_nothing_above_made_the_server_complain(server):
    assert server.complaints == []


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
def test_a_pause_holds_new_requests_and_ends_awaits_or_keeps_the_running(server, mode):
    asked = {"max_tokens": 1000, "ignore_eos": True, "seed": 1}
    [whole] = server.complete("abc", **asked)["choices"]
    with ThreadPoolExecutor() as pool:
        running = pool.submit(server.complete, "abc", **asked)
        wait_until(lambda: server.metric("num_requests_running"))
        assert server.http.post(f"/pause?mode={mode}").json() == {"status": "paused"}
        try:
            assert server.metric("num_requests_running") == (mode == "keep")
            later = pool.submit(server.complete, "abc", **asked)
            wait_until(lambda: server.metric("num_requests_waiting"))
            assert server.http.get("/is_paused").json() == {"is_paused": True}
            assert server.metric("num_requests_running") == (mode == "keep")
        finally:
            assert server.http.post("/resume").json() == {"status": "resumed"}
        [choice] = running.result()["choices"]
        assert choice["finish_reason"] == "abort" if mode == "abort" else choice == whole
        assert later.result()["choices"] == [whole]


def test_a_resume_overtakes_a_pause_that_still_waits(server):
    endless = {"prompt": "a", "n": 64, "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with ThreadPoolExecutor() as pool, server.http.stream("POST", "/v1/completions", json=endless):
        pause = pool.submit(server.http.post, "/pause?mode=wait")
        wait_until(lambda: server.http.get("/is_paused").json()["is_paused"])
        server.http.post("/resume")
        assert pause.result(60).status_code == 409
        assert tokens(server, priority=-1, max_tokens=1)


def test_a_pause_with_a_mistake_is_refused(server):
    for query in "mode=later", "mod=keep":
        assert server.http.post(f"/pause?{query}").status_code == 400
    assert server.http.get("/is_paused").json() == {"is_paused": False}


def test_a_prediction_changes_nothing_but_its_usage_counts(server):
    letter = server.http.post("/tokenize", json={"prompt": "a"}).json()["tokens"]
    body = CHAT | {"allowed_token_ids": letter, "max_tokens": 5}
    for content in "aaaabb", [{"type": "text", "text": text} for text in ("aa", "aabb")]:
        prediction = {"prediction": {"type": "content", "content": content}}
        reply = server.http.post("/v1/chat/completions", json=body | prediction).json()
        assert reply["choices"][0]["message"]["content"] == "aaaaa"
        assert reply["usage"]["completion_tokens"] == 5
        assert reply["usage"]["completion_tokens_details"] == {
            "reasoning_tokens": 0,
            "accepted_prediction_tokens": 4,
            "rejected_prediction_tokens": 2,
        }
