"""`host_drafter` in real servers, with two ranks and beside other plugins."""

import random

import pytest

from hookspecs.testing import Server
from support import random_prompt
from support.families import FIRST

pytestmark = pytest.mark.usefixtures("samples")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", *(one for one in FIRST if one != "qwen3_5")])
@pytest.mark.exhaustive_after(1)
def test_right_wrong_and_random_drafts_change_no_bit_on_two_ranks(tiny_checkpoint, family):
    others = "scheduler_compute_share,worker_ext" + ",ple_offload" * (family == "qwen4_exp")
    flags = tiny_checkpoint(family), "--threads=1", "--tensor-parallel-size=2"
    rng, accepted = random.Random(0), "spec_decode_num_accepted_tokens_total"
    with Server(*flags, f"--plugins=oracle,{others}") as server, Server(*flags) as plain:
        for temperature in 0, 1:
            asked = {"temperature": temperature, "seed": 1, "max_tokens": 40, "logprobs": 2}
            asked |= {"prompt": random_prompt(30), "return_token_ids": True, "ignore_eos": True}
            expected = plain.complete(cache_salt=str(temperature), **asked)
            for slips in 0, 0.3, 1:
                true, before = expected["choices"][0]["token_ids"], server.metric(accepted)
                future = [(token + (rng.random() < slips)) % 259 for token in true]
                reply = server.complete(future=future, cache_salt=f"{temperature} {slips}", **asked)
                assert (reply["choices"], reply["usage"]) == (
                    expected["choices"],
                    expected["usage"],
                )
                assert (server.metric(accepted) > before) == (slips < 1)
        assert not server.metric("spec_decode_num_failures_total")
