"""A prefill server and a decode server, on good days and on the bad ones that users report."""

import itertools
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection

import httpx
import pytest

from hookspecs.testing import free_port, random_prompt, wait_until
from hookspecs.testing.suites import ConnectorSuite

LEASE = READ = 3
EXPIRED, FAILED = "nixl_num_kv_expired_reqs_total", "nixl_num_failed_transfers_total"
SEEDS = itertools.count()


def fresh(length=100):
    return random_prompt(length, f"fresh {next(SEEDS)}")


@pytest.fixture(scope="module")
def channel():
    return f"127.0.0.1:{free_port()}"


@pytest.fixture(scope="module")
def alone(node, tiny_checkpoint):
    """The choices of a server without the plugin."""
    with node(tiny_checkpoint()) as plain:
        yield lambda prompt, **fields: plain.answer(prompt, **fields)[0]


@pytest.fixture(scope="module")
def prefill(node, tiny_checkpoint, channel):
    flags = "--plugins=kv_nixl", f"--nixl-lease-seconds={LEASE}"
    with node(tiny_checkpoint(), *flags, "--nixl-side-channel", channel) as server:
        yield server


@pytest.fixture(scope="module")
def decode(node, tiny_checkpoint, channel):
    flags = "--plugins=kv_nixl", "--admin", "--kv-cache-tokens=4096"
    flags += f"--nixl-read-timeout={READ}", f"--nixl-peers={channel}"
    with node(tiny_checkpoint(), *flags) as server:
        yield server


@pytest.fixture(scope="module")
def strict(node, tiny_checkpoint, channel):
    flags = "--plugins=kv_nixl", "--kv-load-failure-policy=fail", "--max-num-seqs=1"
    with node(
        tiny_checkpoint(), *flags, "--nixl-peers", f"{channel},127.0.0.1:{free_port()}"
    ) as it:
        yield it


@pytest.fixture(autouse=True)
def both_come_to_rest(prefill, decode):
    yield
    prefill.await_rest()
    decode.await_rest()


class TestConformance(ConnectorSuite):
    plugin = "kv_nixl"

    @pytest.fixture
    def server(self, prefill, decode):
        self.peer = prefill
        return decode.server

    def prime(self, server, body):
        return {"kv_transfer_params": self.peer.prefill(**body)}

    def sabotage(self, server, options):
        return self.peer.stopped()


@pytest.mark.parametrize("length", [1, 2, 32, 33, 34, 500])
def test_decode_gets_all_but_the_last_token_and_frees_the_lease(prefill, decode, alone, length):
    prompt, expired = fresh(length), prefill.metric(EXPIRED)
    assert decode.answer(prompt, prefill.prefill(prompt)) == (alone(prompt), length - 1)
    prefill.await_rest()
    assert prefill.metric(EXPIRED) == expired


def test_only_the_blocks_that_decode_lacks_are_read(prefill, decode, alone):
    def blocks_read(prompt):
        before = decode.metric("nixl_bytes_transferred_sum")
        assert decode.answer(prompt, prefill.prefill(prompt)) == (alone(prompt), len(prompt) - 1)
        return decode.metric("nixl_bytes_transferred_sum") - before

    prompt = fresh(161)
    two = blocks_read(prompt[:65])
    assert (blocks_read(prompt), blocks_read(prompt)) == (1.5 * two, 0)


def test_every_choice_of_a_call_gets_its_kv(prefill, strict, alone):
    prompts = [fresh(40), fresh(70)]
    assert strict.answer(prompts, prefill.prefill(prompts, n=2), n=2) == (alone(prompts, n=2), 108)


@pytest.mark.parametrize("lengths", [[100], [40, 70]])
def test_decode_may_run_more_choices_than_prefill(prefill, strict, alone, lengths):
    prompts, expired = [*map(fresh, lengths)], prefill.metric(EXPIRED)
    assert strict.answer(prompts, prefill.prefill(prompts), n=3)[0] == alone(prompts, n=3)
    prefill.await_rest()
    assert prefill.metric(EXPIRED) == expired


@pytest.mark.parametrize(
    "change",
    [
        lambda p: "text",
        lambda p: p | {"remote_port": "5600"},
        lambda p: p | {"remote_block_ids": [-1]},
        lambda p: p | {"remote_host": None},
        lambda p: p | {"remote_port": 1},
        lambda p: p | {"do_remote_prefill": "yes"},
        lambda p: p | {"do_remote_decode": True},
    ],
)
def test_malformed_parameters_and_unlisted_peers_are_refused(decode, channel, change):
    params = {"do_remote_prefill": True, "remote_engine_id": "e", "remote_block_ids": [0]}
    params |= {"remote_host": "localhost", "remote_port": int(channel.split(":")[1])}
    assert decode.post([5], params).status_code == 200
    response = decode.post([5], change(params))
    assert (response.status_code, response.json()["error"]["param"]) == (400, "kv_transfer_params")


@pytest.mark.parametrize(
    ("params", "fields", "reason"),
    [
        ({"remote_engine_id": "another"}, {}, "from another server"),
        ({"remote_request_id": "guessed"}, {}, "has expired"),
        ({}, {"cache_salt": "another tenant"}, "another prompt or cache_salt"),
        ({}, {"prompt": [7] * 100}, "another prompt or cache_salt"),
    ],
)
def test_a_load_that_fails_is_recomputed_or_reported(
    prefill, decode, strict, alone, params, fields, reason
):
    """vllm#49250."""
    prompt, failed = fresh(), decode.metric(FAILED)
    asked, expected = {"prompt": prompt} | fields, alone(fields.get("prompt", prompt))
    leases = [prefill.prefill(prompt) for _ in range(2)]
    assert decode.answer(params=leases[0] | params, **asked) == (expected, 0)
    assert decode.answer(**asked) == (expected, 96)  # Nothing wrong has entered the prefix cache.
    assert decode.metric(FAILED) == failed + 1
    response = strict.post(params=leases[1] | params, **asked)
    assert (response.status_code, reason in response.text) == (502, True)
    for lease in leases:
        decode.post(prompt, lease, max_tokens=-1)


def test_block_ids_of_a_client_s_choosing_are_not_read(prefill, decode, alone):
    prompt = fresh()
    params = prefill.prefill(prompt) | {"remote_block_ids": [0, 1, 10**12]}
    assert decode.answer(prompt, params) == (alone(prompt), 99)


@pytest.mark.parametrize("mistake", [{"max_tokens": 10**6}, {"temperature": -1}, {"model": "x"}])
def test_a_refusal_frees_prefill_s_blocks_before_the_lease_ends(prefill, decode, mistake):
    """vllm#41269."""
    prompt, expired = fresh(), prefill.metric(EXPIRED)
    assert decode.post(prompt, prefill.prefill(prompt), **mistake).is_client_error
    prefill.await_rest()
    assert prefill.metric(EXPIRED) == expired


def test_a_lease_outlives_an_abort_just_after_the_prefill(prefill, decode, alone):
    """vllm#26012."""
    prompt = fresh()
    body = {"prompt": prompt, "max_tokens": 3000, "ignore_eos": True, "stream": True}
    body["kv_transfer_params"] = {"do_remote_decode": True}
    with prefill.http.stream("POST", "/v1/completions", json=body) as stream:
        params = json.loads(next(stream.iter_lines()).removeprefix("data: "))["kv_transfer_params"]
    wait_until(lambda: prefill.metric("num_requests_running") == 0)
    assert prefill.metric("kv_cache_usage_perc") > 0
    assert decode.answer(prompt, params) == (alone(prompt), 99)


def test_heartbeats_keep_one_lease_while_the_rest_expire(prefill, strict, alone):
    """vllm#58222."""
    prompt, expired = fresh(), prefill.metric(EXPIRED)
    # It does not stream, since a stream that falls behind is parked, and would make room.
    hog = {"prompt": [5], "max_tokens": 4000, "n": 128, "ignore_eos": True}
    with ThreadPoolExecutor() as pool:
        with closing(HTTPConnection("127.0.0.1", strict.http.base_url.port)) as hogging:
            hogging.request("POST", "/v1/completions", json.dumps(hog))
            wait_until(lambda: strict.metric("num_requests_waiting") > 100)
            queued = pool.submit(strict.answer, prompt, prefill.prefill(prompt))
            for _ in range(3):
                prefill.prefill(fresh())
            wait_until(lambda: prefill.metric(EXPIRED) == expired + 3)
            assert prefill.server.log.count("The KV lease of request cmpl-") == expired + 3
            assert not queued.done()
        assert queued.result() == (alone(prompt), 99)


def test_a_pending_load_holds_up_no_other_request(prefill, decode, alone):
    """And vllm#25844: the load of a request that was cancelled reports later."""
    prompt, other = fresh(), fresh(600)
    params, log = prefill.prefill(prompt), decode.server.complaints
    with ThreadPoolExecutor() as pool, prefill.stopped():
        pending = pool.submit(decode.post, prompt, params, timeout=READ - 1)
        wait_until(lambda: decode.metric("kv_cache_usage_perc"))
        assert decode.answer(other) == (alone(other), 0)
        assert not pending.done()
        assert isinstance(pending.exception(), httpx.TimeoutException)
        wait_until(lambda: decode.metric("num_requests_waiting") == 0)
    decode.await_rest()
    assert decode.server.complaints == log
    assert decode.answer(prompt)[0] == alone(prompt)


@pytest.mark.exhaustive
def test_a_thousand_requests_through_disconnects_stops_and_restarts(prefill, decode, alone):
    """vllm#46240 and vllm#49238."""
    rng = random.Random(6)
    stems = [fresh(400) for _ in range(20)]
    prompts = [[*rng.choice(stems)[: rng.randrange(400)], token] for token in range(3, 123)]
    expected = [alone(prompt) for prompt in prompts]
    faults = [(side, fault) for side in (prefill, decode) for fault in ["restart"] + ["stop"] * 5]
    schedule = dict(zip(rng.sample(range(20, 950), len(faults)), faults, strict=True))
    outcomes = []

    def client(number, patience):
        params = None
        with suppress(httpx.TransportError, AssertionError):
            params = prefill.prefill(prompts[number])
        try:
            response = decode.post(prompts[number], params, timeout=patience or 120)
        except httpx.TransportError as error:
            assert patience or not isinstance(error, httpx.TimeoutException), "it hangs"
            return outcomes.append("lost")
        if response.status_code == 503:
            return outcomes.append("lost")
        assert response.json()["choices"] == expected[number]
        cached = response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
        return outcomes.append("loaded" if cached == len(prompts[number]) - 1 else "computed")

    with ThreadPoolExecutor(8) as pool:
        clients = []
        for index in range(1000):
            patience = rng.uniform(0.001, 0.05) if rng.random() < 0.15 else None
            clients.append(pool.submit(client, rng.randrange(len(prompts)), patience))
            if index >= 8:
                clients[index - 8].result(180)
            side, fault = schedule.get(index, (None, None))
            if fault == "restart":
                side.kill()
                side.start()
            elif fault == "stop":
                with side.stopped():
                    time.sleep(rng.uniform(0.05, 0.5))  # The length of the fault.
        for one in clients:
            one.result(180)
    assert len(outcomes) == 1000
    assert outcomes.count("loaded") > 750
    last = fresh()
    assert decode.answer(last, prefill.prefill(last)) == (alone(last), 99)


def test_a_dead_peer_is_reported_at_once_and_a_restarted_one_is_read_again(prefill, strict, alone):
    """vllm#49238, for a decode server that knew the old process."""
    first, second = fresh(), fresh()
    assert strict.answer(first, prefill.prefill(first)) == (alone(first), 99)
    stale = prefill.prefill(second)
    prefill.kill()
    assert "cannot be reached" in strict.post(second, stale).text
    prefill.start()
    assert "before a restart" in strict.post(second, stale).text
    assert strict.answer(second, prefill.prefill(second)) == (alone(second), 99)
