"""All four of the engine's plugins, on a prefill and a decode server of a recurrent model."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from safetensors.torch import load_file

from hookhost_worker_ext.sender import WeightSender
from hookspecs.testing import Server, free_port, random_prompt, wait_until

ASKED = {"max_tokens": 8, "seed": 1, "logprobs": 2}
FLAGS = (
    *("--threads=1", "--admin", "--prefill-compute-share=0.5", "--max-parallel-prefills=1"),
    "--plugins=ple_offload,kv_nixl,scheduler_compute_share,worker_ext",
)
SEEDS = itertools.count()


def fresh(length=100):
    return [*random_prompt(length, next(SEEDS)), 2, 9]


def answer(server, prompt, params=None, **fields):
    """The choices, and the tokens that were not computed there."""
    reply = server.complete(prompt, kv_transfer_params=params, **ASKED, **fields)
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def export(prefill, prompt):
    params = {"do_remote_decode": True}
    return prefill.complete(prompt, kv_transfer_params=params, **ASKED)["kv_transfer_params"]


@pytest.fixture(scope="module")
def model(tiny_checkpoint):
    return tiny_checkpoint("qwen4_exp")


@pytest.fixture(scope="module")
def alone(serve, model):
    return lambda prompt: answer(serve("--threads=1", model=model), prompt)[0]


@pytest.fixture(scope="module")
def pair(model):
    channel = f"127.0.0.1:{free_port()}"
    with (
        Server(model, *FLAGS, "--nixl-side-channel", channel) as prefill,
        Server(model, *FLAGS, "--nixl-peers", channel, "--ple-storage=disk") as decode,
    ):
        yield prefill, decode


@pytest.mark.slow
def test_all_four_plugins_together_give_a_plain_server_s_bits(pair, alone):
    (prefill, decode), prompt = pair, fresh()
    first = prefill.complete(prompt, kv_transfer_params={"do_remote_decode": True}, **ASKED)
    assert first["choices"] == alone(prompt)
    assert answer(decode, prompt, first["kv_transfer_params"]) == (alone(prompt), 101)


@pytest.mark.slow
def test_a_pending_load_holds_no_lane_and_is_not_billed(pair, alone):
    (prefill, decode), prompt, other = pair, fresh(), fresh(600)
    expected, params = [alone(prompt), alone(other)], export(prefill, prompt)
    billed = decode.metric("scheduler_compute_seconds_total")
    with ThreadPoolExecutor() as pool:
        with prefill.stalled():
            pending = pool.submit(answer, decode, prompt, params)
            wait_until(lambda: decode.metric("kv_cache_usage_perc"))
            assert decode.metric("scheduler_compute_seconds_total") == billed
            assert answer(decode, other) == (expected[1], 0)
            assert not pending.done()
        assert pending.result() == (expected[0], 101)


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_no_kv_crosses_an_update_of_one_side(pair, alone, model, side):
    prefill, decode = pair
    weights = load_file(model / "model.safetensors")
    name = next(name for name in weights if name.endswith("v_proj.weight"))
    before, after, last = fresh(), fresh(), fresh()
    params = export(prefill, before)
    with WeightSender((prefill if side == "prefill" else decode).url) as sender:
        sender.push({name: -weights[name]})
        try:
            for prompt, lease in (before, params), (after, export(prefill, after)):
                choices, cached = answer(decode, prompt, lease)
                assert (choices == alone(prompt), cached) == (side == "prefill", 0)
                assert choices == answer(decode, prompt, cache_salt="cold")[0]
        finally:
            sender.push({name: weights[name]})
    assert answer(decode, last, export(prefill, last)) == (alone(last), 101)


def test_a_dead_table_process_stops_its_server_and_a_dead_worker_its_table_process(pair):
    """It ends both servers, so it comes last."""
    prefill, decode = pair
    [idle], [orphan] = (server.ranks[0].children() for server in pair)
    idle.kill()
    orphan.suspend()
    orphan.parent().kill()
    assert prefill.process.wait(30) == decode.process.wait(30) == 1
    assert "ple_offload: phase idle" in prefill.log
    wait_until(lambda: "hookhost_ple_offload.child" not in command_of(orphan), 30)


def command_of(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:  # A zombie is one too.
        return []
