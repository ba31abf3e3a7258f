"""Sliding windows free their blocks: the rules without a model, and the bits with one."""

import math

import pytest
import torch

from hookspecs import Config, StepPlan
from hookspecs.models import StateGroup
from hookspecs.ops import BLOCK_TOKENS, Block
from host.engine.cache import FREED
from host.ops.device import CPU
from host.worker import sizing, worker
from host.worker.caches import allocate
from support import Engine, random_prompt, request
from support.rig import BLOCK, Rig

WINDOW = 2 * BLOCK


def turn(rig, prompt, **fields):
    """The tokens that came from the cache."""
    ticket = rig.add(prompt, **fields)
    rig.drain()
    return rig.outputs[ticket][0].cached_tokens


def in_use(pool):
    return pool.size - pool.num_free


def test_long_requests_run_side_by_side_in_the_room_that_they_free():
    rig = Rig(blocks=30, window=WINDOW)
    for first in range(4):
        rig.add(range(first, first + 100), max_tokens=20)
    rig.drain()
    assert max(step.decode_tokens for step in rig.reports) >= 3
    assert rig.metrics.value("num_preemptions_total") == 0


def test_a_prompt_runs_in_a_pool_of_one_window():
    rig = Rig(sliding=(3, WINDOW))
    turn(rig, range(30))
    assert [step.prefill_tokens["0"] for step in rig.reports] == [12, 4, 4, 4, 4, 2]


def test_a_prompt_takes_its_next_block_from_a_later_request():
    rig = Rig(sliding=(4, WINDOW), max_num_batched_tokens=4)
    rig.add(range(30))
    for _ in range(4):
        rig.step()
    rig.plan = lambda view: StepPlan(prefill_order=view.prefills[::-1], max_prefills=1)
    rig.add([-1] * 3, max_tokens=9)
    rig.drain()
    assert rig.metrics.value("num_preemptions_total") == 1
    assert [len(outputs) for outputs in rig.outputs] == [1, 9]


@pytest.mark.parametrize(("shared", "hit"), [(60, 60), (42, 40), (20, 0)])
def test_a_prefix_is_a_hit_if_the_window_at_its_end_is_cached(shared, hit):
    rig = Rig(sliding=(10, WINDOW), max_num_batched_tokens=4)
    turn(rig, range(61))
    assert turn(rig, [*range(shared), -1]) == hit


@pytest.mark.parametrize(("kept", "hit"), [(39, 36), (41, 40), (101, 100)])
def test_a_session_goes_on_from_its_prompt_or_its_reply_when_the_pool_has_turned_over(kept, hit):
    rig = Rig(blocks=100, sliding=(12, WINDOW), max_num_batched_tokens=8)
    turn(rig, range(41), max_tokens=61, session_id="s")
    history = [*range(41), *(output.token_ids[0] for output in rig.outputs[0])]
    turn(rig, [-1] * 100)
    assert turn(rig, [*history[:kept], -1]) == hit


def test_a_session_keeps_its_window_when_a_turn_is_aborted_in_the_queue():
    rig = Rig(blocks=100, sliding=(12, WINDOW))
    turn(rig, range(41), session_id="s")
    rig.core.abort(rig.add(range(90), session_id="s"))
    turn(rig, [-1] * 100)
    assert turn(rig, range(90)) == 40


def test_a_session_keeps_a_prefix_that_was_computed_twice():
    """The first copy is still in the full group, where it would soon be evicted."""
    rig = Rig(blocks=30, sliding=(8, WINDOW))
    turn(rig, range(41))
    turn(rig, [-1] * 36)
    assert turn(rig, range(41), max_tokens=60, session_id="s") == 0
    assert turn(rig, range(42)) == 40


@pytest.mark.parametrize(
    ("family", "changes", "windows"),
    [
        ("mistral", {}, [16]),
        ("mistral", {"layer_types": ["sliding_attention"] * 3 + ["full_attention"]}, [None]),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 0}, [9]),
        ("gemma4", {}, [16, None]),
        ("gpt_oss", {}, [None, 16]),
    ],
)
def test_a_group_slides_if_all_of_its_layers_do(tiny_checkpoint, family, changes, windows):
    groups = Engine(tiny_checkpoint(family, **changes)).worker.layout.groups
    assert [group.window for group in groups] == windows


@pytest.mark.parametrize("ops", ["native", "reference"])
def test_a_long_gemma_4_request_holds_only_a_window_s_blocks_with_the_same_bits(
    tiny_checkpoint, monkeypatch, ops
):
    def start(allocate):
        monkeypatch.setattr(worker, "allocate", allocate)
        limits = {"kv_cache_tokens": 1024, "max_num_seqs": 1, "max_num_batched_tokens": 64}
        return Engine(tiny_checkpoint("gemma4"), ops=ops, **limits)

    def unwindowed(config, groups, *rest, **named):
        return allocate(
            config, [StateGroup(g.name, g.kind, g.block) for g in groups], *rest, **named
        )

    whole = start(unwindowed)
    engine = start(
        lambda *arguments, **named: allocate(*arguments, **named | {"connectors": False})
    )
    (sliding, full), held, launch = engine.core.cache.pools, [], engine.executor.launch
    assert (sliding.size, full.size) == (13, 32)
    sliding.take(1)  # No request gets the block that freed entries name, so it can hold NaN.
    engine.worker.runner._caches[0][FREED] = torch.nan
    engine.executor.launch = lambda chunks: held.append(in_use(sliding) - 1) or launch(chunks)

    asked = request(random_prompt(960), max_tokens=64, seed=1, logprobs=2)
    assert engine.run(asked) == whole.run(asked)
    assert (max(held[:15]), max(held[15:])) == (3, 2)  # With a chunk, and while it decodes.


def pools(max_length=2**17, connectors=False, full=1, **options):
    """In tokens, for 4 GiB. A token takes 80 kB in the full layers, and 800 kB in the others."""
    block = (
        Block((80_000 * BLOCK_TOKENS,), torch.int8),
        Block((800_000 * BLOCK_TOKENS,), torch.int8),
    )
    groups = [StateGroup("sliding", "attention", block[1], 1024)]
    groups += [StateGroup("full", "attention", block[0])] * full
    memory = sizing.Memory(CPU, 1)
    tokens, blocks = sizing.attention_pools(
        Config(**options), groups, memory, max_length, connectors
    )
    assert math.ceil(tokens / BLOCK_TOKENS) == max(blocks.values())
    return tokens, blocks["sliding"] * BLOCK_TOKENS


def test_the_memory_that_windows_save_goes_to_the_full_layers(monkeypatch):
    monkeypatch.setattr(sizing.machine, "free_memory", lambda: 64 * sizing.GIB)
    assert pools(connectors=True) == pools(max_length=1024) == (4864, 4864)
    assert pools(full=0) == (5344, 5344)
    assert pools() == (13664, 4000)
    assert pools(max_num_seqs=1, enable_prefix_caching=False) == (37664, 1600)
    assert pools(kv_cache_tokens=1000) == (1000, 1024)
    assert pools(kv_cache_tokens=2**17, max_num_seqs=4) == (2**17, 4 * 1088 + 512 + 2**15)
    assert pools(max_model_len=2**17, max_num_batched_tokens=8192) == (2**17, 1088 + 8192)
