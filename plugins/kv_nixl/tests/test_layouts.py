"""Transfers through the real router, between several ranks, and between machines."""

import runpy
from pathlib import Path

import httpx
import pytest

from hookspecs.testing import wait_until
from namespaces import two_machines
from router import free_port
from support import REAL_MODEL, events, random_prompt

EXAMPLE = Path(__file__).parents[3] / "examples/disaggregated.py"


def choices(http, path, body, stream):
    """Whole or streamed, without the ids and times that differ."""
    response = http.post(path, json=body | {"stream": stream}).raise_for_status()
    replies = events(response.text.splitlines()) if stream else [response.json()]
    return [reply["choices"] for reply in replies]


def test_through_the_real_router_the_real_model_answers_as_one_server_does():
    port = free_port(run=3)
    with runpy.run_path(EXAMPLE)["disaggregated"](REAL_MODEL, port) as (_, prefill, decode):
        router = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
        for stream in False, True:
            text = f"{stream}: " + "one two three four five six seven eight " * 5
            for path, fields in {
                "/v1/completions": {"prompt": text, "logprobs": 2},
                "/v1/chat/completions": {
                    "messages": [{"role": "system", "content": text}],
                    "logprobs": True,
                },
            }.items():
                body = {"model": REAL_MODEL, "seed": 1, "max_tokens": 6} | fields
                # Without parameters and with a cold cache, prefill is a server like any other.
                expected = choices(prefill.http, path, body | {"cache_salt": path}, stream)
                loaded = decode.metric("kv_loaded_tokens_total")
                assert choices(router, path, body, stream) == expected
                count = decode.http.post("/tokenize", json=fields).json()["count"]
                assert decode.metric("kv_loaded_tokens_total") == loaded + count - 1
        # The router puts prefill's cached tokens in its reply, so ask decode for its own.
        body = {"prompt": text, "max_tokens": 1, "cache_salt": "new"}
        params = prefill.complete(**body, kv_transfer_params={"do_remote_decode": True})
        usage = decode.complete(**body, kv_transfer_params=params["kv_transfer_params"])["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1
        wait_until(lambda: prefill.metric("kv_cache_usage_perc") == 0)


@pytest.fixture(scope="module")
def two_ranks(node, tiny_checkpoint):
    channel = f"127.0.0.1:{free_port()}"
    flags = "--plugins=kv_nixl", "--tensor-parallel-size=2"
    reading = "--nixl-peers", channel, "--nixl-read-timeout=3", "--kv-cache-tokens=512"
    with (
        node(tiny_checkpoint(), *flags, "--nixl-side-channel", channel) as prefill,
        node(tiny_checkpoint(), *flags, *reading) as decode,
    ):
        yield prefill, decode, channel


def test_equal_sizes_work_and_unequal_ones_are_refused(two_ranks, node, tiny_checkpoint):
    prefill, decode, channel = two_ranks
    prompt = random_prompt(100)
    assert decode.answer(prompt, prefill.prefill(prompt)) == (prefill.answer(prompt)[0], 99)
    flags = "--plugins=kv_nixl", "--nixl-peers", channel, "--kv-load-failure-policy=fail"
    with node(tiny_checkpoint(), *flags) as single:
        response = single.post(prompt, prefill.prefill(prompt))
    assert "--tensor-parallel-size is 2, and ours 1" in response.text


def test_a_read_that_stalls_in_flight_writes_to_no_block_that_is_in_use(two_ranks):
    """vllm#32255. Rank 0 grants the claim, so the read from the stopped rank 1 is really posted."""
    prefill, decode, _ = two_ranks
    prompt, *others = (random_prompt(150, seed) for seed in range(1, 5))
    expected = [prefill.answer(one)[0] for one in (prompt, *others)]
    decode.answer(prompt[:3], prefill.prefill(prompt[:3]))  # The connection exists.
    params = prefill.prefill(prompt)
    with prefill.stopped(rank=1):
        assert decode.answer(prompt, params) == (expected[0], 0)
        assert decode.metric("kv_cache_usage_perc") == 5 / 16
        assert [decode.answer(one)[0] for one in others] == expected[1:]
        assert "stalled peer" in decode.post(random_prompt(400)).text
    decode.await_rest()
    assert [decode.answer(one) for one in others[:0:-1]] == [(e, 128) for e in expected[:1:-1]]
    assert decode.post(random_prompt(400)).is_success


def test_a_transfer_crosses_between_two_machines(node, tiny_checkpoint):
    """The model is recurrent, so its state crosses too."""
    prompt, model = random_prompt(300), tiny_checkpoint("qwen4_exp")
    with two_machines() as (first, second):
        flags = "--plugins=kv_nixl", f"--nixl-side-channel={first.address}:5600"
        with first.inside(), node(model, *flags, prefix=first.prefix) as prefill:
            expected, params = prefill.answer(prompt)[0], prefill.prefill(prompt)
            flags = "--plugins=kv_nixl", f"--nixl-peers={first.address}:5600"
            with second.inside(), node(model, *flags, prefix=second.prefix) as decode:
                assert decode.answer(prompt, params) == (expected, 299)
