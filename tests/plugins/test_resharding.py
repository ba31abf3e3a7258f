"""KV that kv_nixl moves between different numbers of ranks, on each back end's layout."""

import ctypes

import pytest
import torch

from hookhost_kv_nixl.pieces import merge, plan
from hookhost_kv_nixl.wire import Region
from host.worker.transports import shards_of
from support import random_prompt
from support.oracle import forward, load, new_caches, reference
from support.ranks import on_ranks

slow = pytest.mark.slow
PROMPT = [258, *random_prompt(39)]
MOVED = 35
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
MODELS = {
    "llama": {"num_hidden_layers": 2},
    "gemma4": {},
    "qwen4_exp": {},
    "gpt_oss": {},
    "lfm2": {},
    "qwen3_5": HYBRID | {"linear_num_key_heads": 4, "linear_num_value_heads": 8},
}


def regions(loaded, ranks, caches):
    shards = shards_of(loaded.model.state_groups, ranks.rank, ranks.size).values()
    pairs = zip(caches, shards, strict=True)
    return [Region(cache.data_ptr(), cache[0].nbytes, None, shard) for cache, shard in pairs]


def worst_error(folder, ops, prefill_ranks, decode_ranks, **options):
    def prefill(ranks):
        loaded = load(folder, ranks, ops, **options)
        forward(loaded, caches := new_caches(loaded), (PROMPT[:MOVED], 0, [0, 1]))
        return regions(loaded, ranks, caches), caches

    def decode(ranks):
        loaded = load(folder, ranks, ops, **options)
        caches = new_caches(loaded)
        for here, *theirs in zip(regions(loaded, ranks, caches), *remote, strict=True):
            for _, pieces in plan(ranks.rank, here, theirs, [(3, 0), (2, 1)]):
                for piece in merge(pieces).tolist():
                    ctypes.memmove(*piece)
        return forward(loaded, caches, (PROMPT[MOVED:], MOVED, [3, 2]), before=PROMPT[:MOVED])

    remote, _caches = zip(*on_ranks(prefill_ranks, prefill), strict=True)
    found = on_ranks(decode_ranks, decode)[0]
    with torch.inference_mode():
        expected = reference(folder)(torch.tensor([PROMPT])).logits[0, MOVED:]
    return (found.log_softmax(-1) - expected.log_softmax(-1)).abs().max()


@pytest.mark.parametrize("sizes", [(1, 2), (2, 1)], ids=str)
@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize(
    "ops",
    [
        "native",
        pytest.param("reference", marks=slow),
        pytest.param("triton", marks=[slow, pytest.mark.triton]),
    ],
)
@pytest.mark.slow_after(3)
@pytest.mark.exhaustive_with(
    "triton-gemma4", "triton-qwen4", "triton-gpt", "triton-lfm2", "triton-qwen3_5-(2"
)
def test_decoding_goes_on_from_another_server_s_kv(tiny_checkpoint, ops, family, sizes):
    assert worst_error(tiny_checkpoint(family, **MODELS[family]), ops, *sizes) < 0.002


@pytest.mark.parametrize(
    "sizes", [(4, 1), *(pytest.param(one, marks=slow) for one in [(1, 4), (2, 4), (4, 2)])], ids=str
)
def test_kv_heads_that_several_ranks_hold(tiny_checkpoint, sizes):
    assert worst_error(tiny_checkpoint("qwen3_5", **MODELS["qwen3_5"]), "native", *sizes) < 0.002


def test_keys_and_values_in_16_bits_move_with_their_scales(tiny_checkpoint):
    folder = tiny_checkpoint("llama", **MODELS["llama"])
    assert worst_error(folder, "native", 2, 1, dtype="float16") < 0.03


@slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_next", "gemma3", "phi3", "glm4_moe"])
def test_the_other_families_on_two_ranks(tiny_checkpoint, family):
    assert worst_error(tiny_checkpoint(family), "native", 1, 2) < 0.002
