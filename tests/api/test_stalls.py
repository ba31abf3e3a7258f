"""What one client can make a server do has a bound. `benchmarks/bystander.py` has the times."""

import json
from contextlib import closing, suppress

import psutil
import pytest

from hookspecs.testing import wait_until
from nuisances import CHAT, COMPLETIONS, Call, optional_properties
from support import events, random_prompt

USER = {"role": "user", "content": "a"}
ENDLESS = {"messages": [USER], "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
ENDLESS |= {"max_tokens": 900, "stream": True}
PATIENCE = 60


@pytest.fixture(scope="module")
def server(serve):
    return serve("--admin")


@pytest.fixture(autouse=True)
def comes_to_rest(server):
    yield
    gauges = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
    wait_until(lambda: not any(map(server.metric, gauges)), PATIENCE)
    assert "Traceback" not in server.log


def is_parked(server):
    return server.metric("num_requests_waiting") and not server.metric("num_requests_running")


@pytest.mark.parametrize(
    ("route", "body", "reason"),
    [
        (COMPLETIONS, lambda: {"prompt": ["a", "a" * 5000, "a"]}, "prompt 1 of 3"),
        (CHAT, lambda: {"messages": [USER] * 100_000}, "length <= 32768"),
        (CHAT, lambda: {"messages": [USER] * 300_000}, "more than 524288 keys and strings"),
        (COMPLETIONS, lambda: dict.fromkeys(map(str, range(5000)), 1), "the limit is 4096"),
        (COMPLETIONS, lambda: dict.fromkeys(map(str, range(10**6)), 1), "keys and strings"),
        ("/detokenize", lambda: {"tokens": [5] * (2**20 + 1)}, "length <= 1048576"),
    ],
    ids=["prompts", "messages", "more messages", "fields", "more fields", "tokens"],
)
def test_a_body_past_a_limit_is_refused(server, route, body, reason):
    reply = server.http.post(route, json={"prompt": "a"} | body())
    error, code = reply.json()["error"], "context_length_exceeded" if "prompt" in reason else 400
    assert (reply.status_code, error["code"], reason in error["message"]) == (400, code, True)


def test_a_call_whose_prompt_logprobs_go_unread_stops_as_a_whole(server):
    body = {"prompt": [random_prompt(100, seed) for seed in range(8)], "n": 128, "max_tokens": 1}
    body |= {"echo": True, "logprobs": 20, "stream": True}
    with closing(Call(server.url, COMPLETIONS, body, rate=0)):
        wait_until(
            lambda: is_parked(server) and server.complete("a") and is_parked(server), PATIENCE
        )
        assert server.metric("num_requests_waiting") > 512


def test_a_call_that_was_stopped_as_a_whole_loses_nothing(server):
    body = {"prompt": random_prompt(300), "n": 64, "max_tokens": 2, "ignore_eos": True}
    body |= {"echo": True, "logprobs": 20, "stream": True}
    with server.http.stream("POST", COMPLETIONS, json=body) as reply:
        wait_until(lambda: is_parked(server), PATIENCE)
        choices = [event["choices"][0] for event in events(reply.iter_lines())]
    assert sorted(one["index"] for one in choices if one["finish_reason"]) == [*range(64)]


def test_a_pause_does_not_wait_for_a_client_that_reads_nothing(server):
    before = server.metric("generation_tokens_total")
    with closing(Call(server.url, CHAT, ENDLESS, rate=0)):
        wait_until(lambda: server.metric("generation_tokens_total") > before and is_parked(server))
        try:
            assert server.http.post("/pause?mode=wait", timeout=PATIENCE).is_success
        finally:
            server.http.post("/resume")


def begin_compiling(server):
    """A call, and the process in which its schema is being tried, frozen."""
    body = {"prompt": "a", "guided_json": optional_properties(9000)}
    call = Call(server.url, COMPLETIONS, body)

    def freeze():
        for trial in server.ranks[0].children():
            with suppress(psutil.NoSuchProcess):
                if "python" in trial.cmdline()[0] and "-m" not in trial.cmdline():
                    trial.suspend()
                    return trial
        return None

    return call, wait_until(freeze, PATIENCE)


def test_a_slow_schema_delays_no_other_and_ends_when_its_client_leaves(server):
    call, trial = begin_compiling(server)
    with closing(call):
        large = {"description": "a" * 10**5, "const": 5}
        body = {"prompt": "a", "guided_json": large}
        reply = server.http.post(COMPLETIONS, json=body, timeout=PATIENCE)
        assert reply.json()["choices"][0]["text"] == "5"
    wait_until(lambda: not trial.is_running(), PATIENCE)


def test_a_compilation_that_is_killed_is_no_fault_of_its_schema(server):
    call, trial = begin_compiling(server)
    with closing(call):
        trial.kill()
        call.thread.join()
    error = json.loads(call.reply.partition(b"\r\n\r\n")[2])["error"]
    assert (error["code"], "try again" in error["message"]) == (503, True)
