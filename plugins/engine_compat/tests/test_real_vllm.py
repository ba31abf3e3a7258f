"""The plugin in front of a real vLLM on a CPU. The README says how to run it."""

import json
import os
from importlib.metadata import version

import psutil
import pytest

from hookspecs.testing import Server, wait_until

pytestmark = pytest.mark.skipif(
    not os.environ.get("HOOKHOST_TEST_VLLM"), reason="set HOOKHOST_TEST_VLLM=1 beside a vLLM"
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = (
    *("--plugins", "engine_compat", "--engine", "vllm", "--api-key", "key"),
    *("--dtype", "float32", "--max-model-len", "2048", "--max-num-seqs", "1"),
    *("--engine-args", '{"enforce_eager": true}'),
)
ENV = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
PROMPT = "The capital of France is"
GREEDY = {"temperature": 0, "max_tokens": 8, "session_id": "agent-1", "priority": 1}
CHAT = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}


@pytest.fixture(scope="module")
def server():
    with Server(MODEL, *FLAGS, env=ENV) as server:
        children = descendants(server)
        yield server
        assert server.stop() == 0, server.log
        require_gone(children)


@pytest.fixture(scope="module")
def reference():
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    return model.requires_grad_(False)


def descendants(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    assert children
    return children


def require_gone(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(gone, processes)), 30)


def events(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


def test_tokens_and_logprobs_are_those_of_transformers(server, reference):
    import torch

    reply = server.complete(PROMPT, echo=True, logprobs=2, return_token_ids=True, **GREEDY)
    [choice] = reply["choices"]
    tokens = choice["prompt_token_ids"] + choice["token_ids"]
    expected = reference(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    assert choice["token_ids"] == expected[-8:].argmax(-1).tolist()
    theirs = [float(row[token]) for row, token in zip(expected, tokens[1:], strict=True)]
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(theirs, abs=1e-2)
    assert server.complete(tokens[:-8], **GREEDY)["choices"][0]["text"] == choice[
        "text"
    ].removeprefix(PROMPT)


def test_the_session_id_is_dropped_only_by_old_releases(server):
    server.complete(PROMPT, **GREEDY)
    release = tuple(map(int, version("vllm").split(".")[:2]))
    assert server.log.count("does not take session_id") == (release <= (0, 27))
    assert "does not take priority" not in server.log


def test_a_chat_ends_by_itself_and_streams_the_same_text(server):
    body = CHAT | GREEDY | {"max_tokens": 100}
    [whole] = server.http.post("/v1/chat/completions", json=body).json()["choices"]
    assert "Paris" in whole["message"]["content"] and whole["finish_reason"] == "stop"
    response = server.http.post("/v1/chat/completions", json=body | {"stream": True})
    pieces = [e["choices"][0]["delta"].get("content") or "" for e in events(response.iter_lines())]
    assert len(pieces) > 1 and "".join(pieces) == whole["message"]["content"]


def test_seeded_choices_differ_and_repeat(server):
    asked = {"n": 3, "seed": -2, "max_tokens": 12, "top_k": 50, "session_id": "agent-1"}
    first, second = (server.complete("Once upon a", **asked)["choices"] for _ in range(2))
    assert first == second and len({choice["text"] for choice in first}) == 3


def test_a_repeated_token_is_not_taken_for_an_old_one(server):
    reply = server.complete(PROMPT, logit_bias={"500": 100}, return_token_ids=True, **GREEDY)
    assert reply["choices"][0]["token_ids"] == [500] * 8


def test_prefill_only_requests(server):
    for limit in (0, 1):
        transfer = {"do_remote_decode": True, "do_remote_prefill": False}
        reply = server.complete(
            PROMPT, kv_transfer_params=transfer, **GREEDY | {"max_tokens": limit}
        )
        assert reply["usage"]["completion_tokens"] == limit


def test_the_cache_is_shared_only_within_a_salt(server):
    def cached(salt):
        reply = server.complete([*range(100, 400)], max_tokens=1, cache_salt=salt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) > 0 for salt in "aab"] == [False, True, False]


def test_a_disconnect_or_a_stop_string_frees_the_only_seat(server):
    endless = {"prompt": PROMPT, "max_tokens": 2000, "ignore_eos": True, "temperature": 0}
    with server.http.stream("POST", "/v1/completions", json=endless | {"stream": True}) as response:
        next(events(response.iter_lines()))
    # On a CPU, 2,000 tokens take longer than these requests will wait.
    for body in (endless | {"stop": "Paris"}, {"prompt": PROMPT, "max_tokens": 1}):
        server.http.post("/v1/completions", json=body, timeout=15).raise_for_status()


def test_vllms_refusal_is_a_400(server):
    response = server.http.post("/v1/completions", json={"prompt": PROMPT, "top_p": 0})
    assert response.status_code == 400 and "top_p" in response.json()["error"]["message"]


def test_a_killed_engine_stops_the_server():
    with Server(MODEL, *FLAGS, env=ENV) as server:
        children = descendants(server)
        [core] = [child for child in children if "EngineCor" in child.name()]
        core.kill()
        assert server.process.wait(60) != 0
        assert "its engine died" in server.log
        require_gone(children)
