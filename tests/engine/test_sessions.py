"""A session's KV is evicted last, and that changes speed alone."""

import gc
import tracemalloc
from urllib.parse import quote

import pytest

from support import random_prompt
from support.rig import Rig
from support.router import router

HISTORY = [1] * 17


def turn(rig, prompt=HISTORY, **fields):
    """The tokens that came from the cache."""
    ticket = rig.add(prompt, **fields)
    rig.drain()
    return rig.outputs[ticket][0].cached_tokens


def turn_over(rig):
    for _ in range(8):
        turn(rig, [100 + len(rig.outputs)] * 9)


@pytest.fixture
def rig():
    rig = Rig(blocks=12, session_ttl=60)
    turn(rig, session_id="s")
    return rig


def test_other_traffic_evicts_all_but_the_session(rig):
    turn(rig, [2] * 9)
    turn_over(rig)
    assert rig.metrics.value("num_sessions") == 1
    assert rig.metrics.value("session_retained_tokens") == 16
    assert rig.metrics.value("kv_cache_usage_perc") == 0
    assert (turn(rig), turn(rig, [2] * 9)) == (16, 0)


@pytest.mark.parametrize(
    "end",
    [
        lambda rig: rig.clock.advance(60),
        lambda rig: rig.core.end_session("s"),
        lambda rig: turn(rig, session_id="s", session_final=True),
    ],
)
def test_an_ended_session_is_evicted_like_the_rest(rig, end):
    end(rig)
    turn_over(rig)
    assert rig.metrics.value("num_sessions") == rig.metrics.value("session_retained_tokens") == 0
    assert turn(rig) == 0


def test_each_request_renews_the_time_and_replaces_the_prefix(rig):
    rig.clock.advance(50)
    turn(rig, [2] * 9, session_id="s")
    rig.clock.advance(50)
    turn_over(rig)
    assert (turn(rig, [2] * 9), turn(rig)) == (8, 0)


def test_a_request_that_a_stop_string_aborts_is_kept_too():
    rig = Rig(blocks=12)
    ticket = rig.add(HISTORY, session_id="s", max_tokens=9)
    rig.step()
    rig.step()
    rig.core.abort(ticket)
    turn_over(rig)
    assert turn(rig) == 16


def test_a_running_request_does_not_revive_a_deleted_session(rig):
    rig.add(HISTORY, session_id="s", max_tokens=3)
    rig.step()
    assert rig.core.end_session("s")
    rig.drain()
    assert not rig.core.end_session("s")


def test_a_session_never_delays_new_work(rig):
    rig.add([2] * 47)
    assert rig.step().prefill_tokens == {"1": 16}
    assert rig.metrics.value("session_retained_tokens") == 0


def test_tenants_with_one_id_neither_share_nor_displace(rig):
    assert turn(rig, HISTORY[:9], session_id="s", cache_salt="another") == 0
    turn_over(rig)
    assert (turn(rig), turn(rig, HISTORY[:9], cache_salt="another")) == (16, 8)


@pytest.mark.exhaustive
def test_ever_new_ids_leave_memory_flat():
    rig = Rig(max_sessions=100)

    def held_after(numbers):
        for number in numbers:
            turn(rig, [number] * 9, session_id=f"session {number}")
            rig.outputs.clear()
            rig.reports.clear()
        gc.collect()  # It empties Python's free lists too, which swing by 80 kB.
        return tracemalloc.get_traced_memory()[0]

    rig.check_books = lambda: None
    tracemalloc.start()
    try:
        early, late = held_after(range(1000)), held_after(range(1000, 6000))
    finally:
        tracemalloc.stop()
    assert late - early < 50_000  # Ten bytes an id.
    assert rig.metrics.value("num_sessions") == 100


@pytest.fixture(scope="module")
def server(serve):
    return serve("--kv-cache-tokens", "1024")


def ask(http, path="/v1/completions", headers=None, **fields):
    chat = {"messages": [{"role": "user", "content": "hi"}]}
    body = (chat if "chat" in path else {"prompt": "hi"}) | {"max_tokens": 1} | fields
    return http.post(path, json=body, headers=headers)


def delete(server, name):
    return server.http.delete(f"/v1/sessions/{quote(name, safe='')}").json()["deleted"]


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
@pytest.mark.parametrize(
    ("body", "headers", "expected"),
    [
        ("a/b ?#%2F\n\u4f60", {}, "a/b ?#%2F\n\u4f60"),
        ("body", {"X-Session-ID": "header"}, "body"),
        ("", {"X-Session-ID": "\u4f60".encode(), "X-Dynamo-Session-ID": "dynamo"}, "\u4f60"),
        (None, {"X-Session-ID": "", "X-Dynamo-Session-ID": "d" * 256}, "d" * 256),
    ],
)
def test_the_id_comes_from_the_body_or_a_header(server, path, body, headers, expected):
    ask(server.http, path, headers, session_id=body).raise_for_status()
    assert server.metric("num_sessions") == 1
    assert (delete(server, expected), delete(server, expected)) == (True, False)


def test_dynamo_s_final_header_ends_the_session(server):
    for final, left in ("false", 1), ("true", 0):
        ask(server.http, headers={"X-Dynamo-Session-ID": "d", "X-Dynamo-Session-Final": final})
        assert server.metric("num_sessions") == left


def test_a_bad_id_is_refused(server):
    for response in (
        ask(server.http, session_id="x" * 257),
        ask(server.http, session_id=5),
        ask(server.http, headers={"X-Session-ID": "x" * 257}),
    ):
        assert (response.status_code, response.json()["error"]["param"]) == (400, "session_id")


@pytest.mark.slow
def test_behind_the_real_router_each_session_keeps_its_hits(server, serve):
    other = serve("--kv-cache-tokens", "1024", "--max-sessions", "50")
    servers = server, other
    names = [f"agent {number}" for number in range(12)]
    prompts = {name: "".join(map(chr, random_prompt(65, name, vocab=127))) for name in names}
    with router("--policy", "consistent_hash", "--worker-urls", server.url, other.url) as http:

        def everyone():
            replies = [
                ask(http, headers={"X-Session-ID": name}, prompt=prompts[name], seed=1)
                if number % 2
                else ask(http, session_id=name, prompt=prompts[name], seed=1)
                for number, name in enumerate(names)
            ]
            return [reply.raise_for_status().json() for reply in replies]

        first = everyone()
        assert sum(one.metric("num_sessions") for one in servers) == len(names)
        for one in servers:
            for seed in range(12):
                one.complete(random_prompt(100, seed), max_tokens=1)
        for before, after in zip(first, everyone(), strict=True):
            assert after["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
            assert after["choices"] == before["choices"]
