"""Limits, request ids, CORS and a model's defaults, on a server whose limits are low."""

import http.client
import json
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
import pytest

from hookspecs import Config, ConfigError
from hookspecs.testing import wait_until
from host.api import listener
from host.common.thread_pools import SizedPools
from host.frontend.defaults import Defaults, read_defaults
from support import events

PAGE = "https://app.example"
ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def server(serve, tiny_checkpoint, tmp_path_factory):
    folder = shutil.copytree(tiny_checkpoint(), tmp_path_factory.mktemp("limits") / "model")
    defaults = {"top_k": 1, "top_p": None, "max_new_tokens": 7, "typical_p": 0.5}
    (folder / "generation_config.json").write_text(json.dumps(defaults), "utf-8-sig")
    limits = "--max-body-mb 1 --max-num-seqs 2 --max-queued-requests 1 --threads 1 --admin"
    return serve(*limits.split(), "--allowed-origins", PAGE + "/", "--api-key", "k", model=folder)


def test_the_model_s_defaults_apply_unless_the_request_has_its_own(server):
    def text(**fields):
        return server.complete("abc", ignore_eos=True, **fields)["choices"][0]["text"]

    assert text() == text(temperature=0, max_tokens=7) != text(top_k=0, seed=1)
    chat = {"messages": [{"role": "user", "content": "a"}], "ignore_eos": True}
    usage = server.http.post("/v1/chat/completions", json=chat).json()["usage"]
    assert usage["completion_tokens"] == 7
    assert "sets typical_p, which this server does not apply" in server.log


def test_a_generation_config_is_checked(tmp_path):
    def read(**fields):
        (tmp_path / "generation_config.json").write_text(json.dumps(fields))
        return read_defaults(tmp_path)

    assert read_defaults(tmp_path) == read(do_sample=True) == Defaults()
    assert read(do_sample=False, temperature=0.6) == Defaults({"temperature": 0})
    with pytest.raises(ConfigError, match=r"generation_config.json: top_p: .*--generation-config"):
        read(top_p=7)


def test_a_large_body_is_refused_before_it_has_arrived(server):
    head = b"POST /tokenize HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer k\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
        connection.sendall(head + b"Content-Length: 1048577\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"
    chunked = server.http.post("/v1/completions", content=iter([b" " * 2**19] * 3))
    assert (chunked.status_code, "--max-body-mb" in chunked.text) == (413, True)
    body = b'{"prompt": "a"}'
    assert server.http.post("/v1/completions", content=body.ljust(2**20)).status_code == 200


def test_a_text_that_cannot_fit_is_refused_by_its_beginning(server):
    error = server.http.post("/v1/completions", json={"prompt": "a" * 10**6}).json()["error"]
    assert "is 4096 tokens, but the prompt has over 524288" in error["message"]


def test_a_full_queue_refuses_until_there_is_room(server):
    def status(**fields):
        return server.http.post("/v1/completions", json={"prompt": "a", **fields})

    assert status(n=4).json()["error"]["param"] == "n"
    server.http.post("/pause")
    try:
        with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"n": 3}):
            refusal = status(stream=True)
            assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
            assert refusal.json()["error"]["type"] == "rate_limit_error"
    finally:
        server.http.post("/resume")
    wait_until(lambda: status(n=3).is_success)


@pytest.mark.slow
def test_a_stream_waits_for_a_client_that_does_not_read_and_loses_nothing(server):
    body = ENDLESS | {"logprobs": 20, "return_tokens_as_token_ids": True, "n": 3, "seed": 1}
    body |= {"top_k": 0, "max_tokens": 2500}
    before = server.metric("generation_tokens_total")
    with closing(http.client.HTTPConnection("")) as slow:
        slow.sock = socket.socket()
        slow.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        slow.sock.connect(("127.0.0.1", httpx.URL(server.url).port))
        slow.request("POST", "/v1/completions", json.dumps(body), {"Authorization": "Bearer k"})
        reply = slow.getresponse()
        wait_until(lambda: server.metric("generation_tokens_total") > before + 300)
        gauges = "num_requests_running", "kv_cache_usage_perc", "num_requests_waiting"
        wait_until(lambda: [bool(server.metric(name)) for name in gauges] == [False, False, True])
        pieces = [event["choices"][0] for event in events(reply.read().decode().splitlines())]
    [last] = server.complete(**body | {"stream": False, "n": 1, "seed": 3})["choices"]
    odds = [piece["logprobs"]["token_logprobs"][0] for piece in pieces if piece["index"] == 2]
    assert (len(pieces), odds) == (7500, last["logprobs"]["token_logprobs"])


def test_a_client_that_takes_nothing_is_dropped(monkeypatch):
    monkeypatch.setattr(listener, "STALL_SECONDS", 1)
    with listener.bind(Config(port=0)) as door:
        listener.listen(door, Config())
        with socket.create_connection(door.getsockname()), door.accept()[0] as connection:
            connection.settimeout(60)
            with pytest.raises(OSError, match="Connection timed out"):
                connection.sendall(bytes(2**26))


def test_others_are_served_while_a_large_grammar_compiles(server):
    schema = {"type": "object", "properties": {f"p{n}": {"type": "null"} for n in range(1500)}}
    with ThreadPoolExecutor() as pool:
        large = pool.submit(server.complete, "a", structured_outputs={"json": schema}, n=2)
        wait_until(server.ranks[0].children)  # The trial of its grammar.
        with ExitStack() as frozen:
            [trial] = server.ranks[0].children()
            trial.suspend()
            frozen.callback(trial.resume)
            assert server.complete("a", guided_choice=["yes"])["choices"][0]["text"] == "yes"
            assert not large.done()
        assert large.result()["choices"][0]["text"].startswith("{")


def test_large_jobs_take_turns_and_leave_room_for_small_ones():
    lanes, gate = SizedPools(large_from=10), threading.Event()
    first, *others = [lanes.submit(10, gate.wait) for _ in range(8)]
    try:
        assert lanes.submit(9, lambda: "small").result(60) == "small"
        wait_until(first.running)
        assert not any(other.running() for other in others)
    finally:
        gate.set()


def test_a_request_s_id_is_in_its_reply_and_the_log_and_its_prompt_is_not(server):
    def ask(prompt="a secret", **headers):
        reply = server.http.post("/v1/completions", json={"prompt": prompt}, headers=headers)
        name = f"Request {reply.headers['x-request-id']}: "
        return reply, wait_until(lambda: server.log.partition(name)[2]).splitlines()[0]

    reply, line = ask(**{"X-Request-ID": "mine-%s"})
    assert reply.headers["x-request-id"] == "mine-%s"
    assert line.startswith("POST /v1/completions 200 in ")
    assert f"{reply.json()['id']}, 8+" in line
    assert " 400 in " in ask(["a secret", 3])[1]
    assert " 401 in " in ask(Authorization="")[1]
    assert ask(**{"X-Request-ID": "a\tb"})[0].headers["x-request-id"].startswith("req-")
    server.http.get("/a%0Ab%1B")
    wait_until(lambda: "GET /a%0Ab%1B 404" in server.log)
    assert "secret" not in server.log


def test_an_unknown_field_and_a_hint_are_logged_once(server):
    for _ in range(2):
        server.complete("a", user="u", **{"route\nhint": "a secret"})
    assert server.log.count(r"The field 'route\nhint'") == 1
    assert server.log.count("'user'") == server.log.count("hold 'user', a hint") == 1
    assert "secret" not in server.log


@pytest.mark.parametrize(("origin", "allowed"), [(PAGE, PAGE), ("https://other.example", None)])
def test_cors_is_for_the_configured_origins(server, origin, allowed):
    asks = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    with httpx.Client(base_url=server.url, headers={"Origin": origin}, trust_env=False) as page:
        preflight, refusal = page.options("/v1/responses", headers=asks), page.get("/v1/models")
    assert (preflight.is_success, refusal.status_code) == (bool(allowed), 401)
    for reply in preflight, refusal:
        assert reply.headers.get("access-control-allow-origin") == allowed
