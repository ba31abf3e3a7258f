"""Transfers between servers of several ranks."""

import pytest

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


@pytest.mark.slow
def test_equal_sizes_work_and_unequal_ones_are_refused(two_ranks, node, tiny_checkpoint):
    prefill, decode, channel = two_ranks
    prompt = random_prompt(100)
    assert decode.answer(prompt, prefill.prefill(prompt)) == (prefill.answer(prompt)[0], 99)
    flags = "--plugins=kv_nixl", "--nixl-peers", channel, "--kv-load-failure-policy=fail"
    with node(tiny_checkpoint(), *flags) as single:
        response = single.post(prompt, prefill.prefill(prompt))
    assert "--tensor-parallel-size is 2, and ours 1" in response.text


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
