"""kv_nixl behind the real router, and between machines."""

import runpy
from contextlib import nullcontext
from pathlib import Path

import httpx
import pytest

from hookspecs.testing import Server, free_port, random_prompt, wait_until
from support import REAL_MODEL, events
from support.namespaces import two_machines

EXAMPLE = Path(__file__).parents[2] / "examples/disaggregated.py"


def choices(http, path, body, stream):
    """Whole or streamed, without the ids and times that differ."""
    response = http.post(path, json=body | {"stream": stream}).raise_for_status()
    replies = events(response.text.splitlines()) if stream else [response.json()]
    return [reply["choices"] for reply in replies]


@pytest.mark.parametrize(
    ("count", "listed", "expected", "shared"),
    [(0, "", ["", ""], False), (1, "", ["0", "0"], True), (3, "5,2,7", ["5", "2"], False)],
)
def test_the_example_gives_each_server_a_gpu_or_a_share(
    monkeypatch, count, listed, expected, shared
):
    started = []

    def server(model, *flags, env):
        started.append((env["CUDA_VISIBLE_DEVICES"], "--gpu-memory-utilization=0.4" in flags))
        if len(started) == 2:
            raise KeyboardInterrupt
        return nullcontext()

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    monkeypatch.setattr("torch.cuda.device_count", lambda: count)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("hookspecs.testing.Server", server)
    runpy.run_path(EXAMPLE)["main"]()
    assert started == [(gpu, shared) for gpu in expected]


@pytest.mark.slow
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


@pytest.mark.slow
def test_servers_of_different_sizes_share_kv_only_while_their_weights_are_equal(tiny_checkpoint):
    old, new = (tiny_checkpoint("qwen3_5", seed) for seed in (0, 1))
    flags = (
        "--threads=1",
        "--plugins=kv_nixl,worker_ext",
        "--admin",
        "--kv-load-failure-policy=fail",
    )
    channel, body = f"127.0.0.1:{free_port()}", {"prompt": random_prompt(70), "max_tokens": 4}
    body |= {"temperature": 0, "logprobs": 0, "ignore_eos": True}

    def update(server):
        path = {"model_path": str(new)}
        server.http.post("/update_weights_from_disk", json=path).raise_for_status()

    def hand_over():
        first = prefill.complete(**body, kv_transfer_params={"do_remote_decode": True})
        params = {"kv_transfer_params": first["kv_transfer_params"]}
        return first, decode.http.post("/v1/completions", json=body | params).json()

    with (
        Server(old, *flags, "--nixl-side-channel", channel) as prefill,
        Server(old, *flags, "--nixl-peers", channel, "--tensor-parallel-size=2") as decode,
    ):
        update(decode)
        assert "it has other weights" in hand_over()[1]["error"]["message"]
        update(prefill)
        replies = hand_over()
    assert replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 69
    expected, found = (one["choices"][0]["logprobs"]["token_logprobs"] for one in replies)
    assert found == pytest.approx(expected, abs=0.002)


@pytest.mark.slow
def test_a_transfer_crosses_between_two_machines(tiny_checkpoint):
    """The model is recurrent, so its state crosses too."""
    asked = {"prompt": random_prompt(300), "max_tokens": 6, "seed": 1, "logprobs": 2}

    def start(machine, flag):
        flags = "--threads=1", "--plugins=kv_nixl", f"{flag}={first.address}:5600"
        model = tiny_checkpoint("qwen4_exp")
        return Server(model, *flags, env={"UCX_TLS": "tcp"}, prefix=machine.prefix)

    with (
        two_machines() as (first, second),
        first.inside(),
        start(first, "--nixl-side-channel") as prefill,
    ):
        expected = prefill.complete(**asked)["choices"]
        exported = prefill.complete(**asked, kv_transfer_params={"do_remote_decode": True})
        with second.inside(), start(second, "--nixl-peers") as decode:
            reply = decode.complete(**asked, kv_transfer_params=exported["kv_transfer_params"])
    assert reply["choices"] == expected
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 299
