"""Transfers between servers of several ranks."""

from contextlib import contextmanager

import pytest
import torch
from transformers import AutoModelForCausalLM

from hookspecs.testing import free_port, random_prompt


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


@pytest.mark.exhaustive
def test_equal_sizes_give_equal_bits(two_ranks):
    prefill, decode, _ = two_ranks
    prompt = random_prompt(100)
    assert decode.answer(prompt, prefill.prefill(prompt)) == (prefill.answer(prompt)[0], 99)


@contextmanager
def one_rank_and_two(node, model):
    """Each can take either role, and fails a request whose KV it cannot get."""
    port = free_port(run=2)
    channels = [f"127.0.0.1:{port + n}" for n in range(2)]
    flags = "--plugins=kv_nixl", "--kv-load-failure-policy=fail", "--nixl-peers", ",".join(channels)
    with (
        node(model, *flags, "--nixl-side-channel", channels[0]) as one,
        node(model, *flags, "--nixl-side-channel", channels[1], "--tensor-parallel-size=2") as two,
    ):
        yield one, two


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_5",
        "llama",
        "gemma4",
        "qwen4_exp",
    ],
)
@pytest.mark.exhaustive_after(2)
@pytest.mark.slow
def test_one_rank_and_two_reuse_each_other_s_kv(node, tiny_checkpoint, family):
    model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint(family))
    with one_rank_and_two(node, tiny_checkpoint(family)) as servers:
        for seed, (prefill, decode) in enumerate([servers, servers[::-1]]):
            whole = random_prompt(200, seed)
            for prompt in whole[:100], whole:  # Then decode may need only the later blocks.
                params = prefill.prefill(prompt)
                [choice], cached = decode.answer(prompt, params, return_token_ids=True)
                assert cached == len(prompt) - 1
                with torch.inference_mode():
                    logits = model(torch.tensor([prompt + choice["token_ids"]])).logits
                odds = logits[0, cached:-1].log_softmax(-1)[range(6), choice["token_ids"]]
                found = choice["logprobs"]["token_logprobs"]
                assert found == pytest.approx(odds.tolist(), abs=0.002)
            prefill.await_rest()
            assert not decode.server.complaints


@pytest.mark.slow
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
