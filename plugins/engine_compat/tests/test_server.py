"""Fake engines behind real servers."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from hookspecs.testing import Server, only_error, run_host, wait_until

ENV = {"PYTHONPATH": str(Path(__file__).parent / "site")}
ENGINES = {
    "Vllm032": ("--plugins", "gate", "--api-key", "key", "--max-num-seqs", "7"),
    "Vllm027": (),
    "Vllm009": (),
    "Proxy": ("--engine-keywords", "priority"),
}
PREFILL = {"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None}
PATHS = {
    "text": ("/v1/completions", {"prompt": "hello"}),
    "tokens": ("/v1/completions", {"prompt": [10, 11, 12]}),
    "chat": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "hello"}]}),
}
KINDS = {
    "one": {"max_tokens": 4},
    "several": {"max_tokens": 4, "n": 3},
    "prefill for a peer": {"max_tokens": 1, "kv_transfer_params": PREFILL},
    "prompt only": {"max_tokens": 0},
}


class FakeServer(Server):
    def __init__(self, model, folder, engine, *flags):
        self.journal = folder / f"{engine}.jsonl"
        super().__init__(
            model,
            *("--plugins", "engine_compat", "--engine", f"fake_engines:{engine}"),
            *("--engine-args", json.dumps({"journal": str(self.journal)}), *flags),
            env=ENV,
        )

    def notes(self, event, reply_id=""):
        notes = map(json.loads, self.journal.read_text().split("\n")[:-1])
        return [n for n in notes if n["event"] == event and n.get("id", "").startswith(reply_id)]

    def post(self, **fields):
        return self.http.post("/v1/completions", json={"prompt": "hello", **fields})

    @property
    def child_lives(self):
        return psutil.pid_exists(self.notes("start")[0]["child"])


@pytest.fixture(scope="module")
def servers(tiny_checkpoint, tmp_path_factory):
    model, folder = tiny_checkpoint(), tmp_path_factory.mktemp("journals")
    with ExitStack() as stack, ThreadPoolExecutor() as pool:

        def start(engine):
            return stack.enter_context(FakeServer(model, folder, engine, *ENGINES[engine]))

        yield dict(zip(ENGINES, pool.map(start, ENGINES), strict=True))


@pytest.fixture
def server(servers):
    return servers["Vllm032"]


def events(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


def text_of(choice):
    message = choice.get("message") or choice.get("delta") or {}
    return choice.get("text") or message.get("content") or ""


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("engine", ENGINES)
def test_every_path_of_every_signature(servers, engine, path, kind, stream):
    server, (route, prompt) = servers[engine], PATHS[path]
    body = {**prompt, **KINDS[kind], "stream": stream, "session_id": "agent-1", "priority": -2}
    response = server.http.post(route, json=body).raise_for_status()
    replies = [*events(response.iter_lines())] if stream else [response.json()]

    choices, n = [choice for reply in replies for choice in reply["choices"]], body.get("n", 1)
    texts = ["".join(text_of(c) for c in choices if c["index"] == index) for index in range(n)]
    assert texts == ["abcd"[: body["max_tokens"]]] * n
    assert [c["finish_reason"] for c in choices if c["finish_reason"]] == ["length"] * n
    transfer = {"got": PREFILL} if "kv_transfer_params" in body else None
    assert replies[-1].get("kv_transfer_params") == transfer

    received = [
        (c.get("session_id"), c["priority"]) for c in server.notes("generate", replies[0]["id"])
    ]
    assert received == [("agent-1" if engine == "Vllm032" else None, -2)] * n
    assert server.log.count("does not take session_id") == (engine != "Vllm032")
    assert "agent-1" not in server.log
    assert not server.notes("abort", replies[0]["id"])


@pytest.mark.parametrize("engine", ["Vllm027", "Vllm009", "Proxy"])
def test_the_old_fakes_do_reject_a_session_id(engine, monkeypatch):
    monkeypatch.syspath_prepend(ENV["PYTHONPATH"])
    kind = getattr(__import__("fake_engines"), engine)
    with pytest.raises(TypeError, match="unexpected keyword argument 'session_id'"):
        object.__new__(kind).generate({}, None, "id", session_id="s")


def test_the_factory_gets_the_model_and_the_hosts_flags(server, tiny_checkpoint):
    [start] = server.notes("start")
    assert (start["model"], start["max_num_seqs"]) == (str(tiny_checkpoint()), 7)


def test_a_constraint_is_refused_before_a_stream_begins(server):
    error = server.post(guided_choice=["a"], stream=True).json()["error"]
    assert (error["code"], error["param"]) == (400, "guided_choice")
    tools = [{"type": "function", "function": {"name": "f"}}]
    chat = PATHS["chat"][1] | {"tools": tools, "max_tokens": 2}
    assert server.http.post("/v1/chat/completions", json=chat).status_code == 200


def test_sampling_fields_and_the_salt_reach_the_engine(server):
    asked = {
        "max_tokens": 5, "min_tokens": 2, "temperature": 0.5, "top_k": 4, "top_p": 0.9,
        "min_p": 0.1, "presence_penalty": 0.2, "frequency_penalty": 0.3, "repetition_penalty": 1.1,
        "logit_bias": {"9": 1.5}, "seed": 8, "stop_token_ids": [30], "ignore_eos": True,
        "logprobs": 1, "prompt_logprobs": 2,
    }  # fmt: skip
    [call] = server.notes("generate", server.complete([10, 11], cache_salt="a", **asked)["id"])
    assert call["params"].items() >= asked.items()
    assert call["prompt"] == {"type": "token", "prompt_token_ids": [10, 11], "cache_salt": "a"}


def test_logprobs_and_cached_tokens_come_back(server):
    reply = server.complete(
        [10, 11, 12], max_tokens=2, logprobs=1, prompt_logprobs=2, return_tokens_as_token_ids=True
    )
    [choice] = reply["choices"]
    assert choice["logprobs"]["top_logprobs"] == [
        {"token_id:5": -0.5, "token_id:67": -2.0},
        {"token_id:5": -0.5, "token_id:68": -2.0},
    ]
    ranks = [at and {id: e["rank"] for id, e in at.items()} for at in choice["prompt_logprobs"]]
    assert ranks == [None, {"11": 3, "5": 1, "6": 2}, {"12": 3, "5": 1, "6": 2}]
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 2


@pytest.mark.parametrize("engine", ["Vllm032", "Proxy"])
def test_a_stop_string_or_a_disconnect_aborts(servers, engine):
    server = servers[engine]
    stopped = server.complete("hello", stop="c", cache_salt="stall")
    assert stopped["choices"][0]["text"] == "ab"
    wait_until(lambda: server.notes("abort", stopped["id"]), 30)

    body = {"prompt": "hello", "stream": True, "cache_salt": "stall"}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        lines = response.iter_lines()
        left = next(events(lines))["id"]
        assert not server.notes("abort", left)
    wait_until(lambda: server.notes("abort", left), 30)


@pytest.mark.parametrize(
    ("fields", "status", "message", "calls"),
    [
        ({"cache_salt": "refuse"}, 400, "no such thing here", 1),
        ({"cache_salt": "bug"}, 500, "TypeError: a bug inside", 1),
        ({"cache_salt": "cancel"}, 500, "the engine cancelled the request", 1),
        ({"kv_transfer_params": 5}, 400, "kv_transfer_params must be an object", 0),
        ({"session_id": "banned"}, 403, "this session is banned", 0),
    ],
)
def test_an_error_harms_only_its_request(server, fields, status, message, calls):
    before = len(server.notes("generate"))
    response = server.post(**{"session_id": "s"} | fields)
    assert response.status_code == status
    assert message in response.json()["error"]["message"]
    assert len(server.notes("generate")) == before + calls
    assert server.post().is_success


def test_the_api_key_applies(server):
    wrong = {"Authorization": "Bearer wrong"}
    assert (
        server.http.post("/v1/completions", json={"prompt": "a"}, headers=wrong).status_code == 401
    )


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (
            ("--plugins", "in_worker", "--engine", "vllm"),
            "plugin in_worker needs the built-in engine, where host_worker_init runs",
        ),
        (("--engine", "fake_engines:short", "--max-model-len", "65"), "exceeds its engine's 64"),
        (("--engine-args", "{}"), "--engine-args needs --engine"),
        (("--engine", "vllm", "--kv-cache-tokens", "999"), "--kv-cache-tokens is a setting of"),
    ],
)
def test_a_refused_start_says_why(tiny_checkpoint, flags, reason):
    arguments = "serve", tiny_checkpoint(), "--port=0", "--plugins=engine_compat", *flags
    assert reason in only_error(run_host(*arguments, env=os.environ | ENV))


def test_a_dead_engine_stops_the_server_loudly(tiny_checkpoint, tmp_path):
    with FakeServer(tiny_checkpoint(), tmp_path, "Vllm027") as server:
        assert server.post(cache_salt="die").status_code == 503
        assert server.process.wait(30) != 0
        assert "plugin engine_compat: its engine died" in server.log
        assert not server.child_lives


def test_sigterm_waits_for_an_async_shutdown(tiny_checkpoint, tmp_path):
    with FakeServer(tiny_checkpoint(), tmp_path, "Proxy") as server:
        assert server.post().is_success
        assert "--engine-keywords" in server.post(session_id="s").json()["error"]["message"]
        assert server.child_lives
        assert server.stop() == 0
        assert not server.child_lives


def test_the_engine_s_processes_do_not_outlive_a_killed_server(tiny_checkpoint, tmp_path):
    with FakeServer(tiny_checkpoint(), tmp_path, "Vllm027") as server:
        child = psutil.Process(server.notes("start")[0]["child"])
        server.process.kill()
        wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, 60)
