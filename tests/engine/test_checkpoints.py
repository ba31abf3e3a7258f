"""Prefix caching for recurrent models: the rules without a model, and the bits with one."""

from concurrent.futures import Future

import pytest

from hookspecs import Export, Load, StepPlan
from support import Engine, random_prompt, request
from support.rig import BLOCK, Rig, next_token

PROMPT = list(range(21))


def turn(rig, prompt, **fields):
    """The tokens that came from the cache."""
    ticket = rig.add(prompt, **fields)
    rig.drain()
    return rig.outputs[ticket][0].cached_tokens


@pytest.fixture
def rig():
    rig = Rig(recurrent=40)
    turn(rig, PROMPT, max_tokens=3)
    rig.reports.clear()
    return rig


@pytest.mark.parametrize("shared", range(1, 21))
def test_a_shared_prefix_of_any_length_hits_its_last_checkpoint_and_then_its_last_block(
    rig, shared
):
    """vllm#45238."""
    assert turn(rig, [*PROMPT[:shared], *[-1] * 9]) == shared - shared % (2 * BLOCK)
    assert turn(rig, [*PROMPT[:shared], *[-2] * 9]) == shared - shared % BLOCK


def test_the_next_turn_goes_on_from_the_prompt_or_from_the_reply(rig):
    reply = [output.token_ids[0] for output in rig.outputs[0]]
    assert turn(rig, [*PROMPT, -1, -1]) == 21
    assert turn(rig, [*PROMPT, *reply, -1]) == 23


def test_a_long_prompt_leaves_few_checkpoints():
    rig = Rig(blocks=300, recurrent=200, max_num_batched_tokens=500)
    turn(rig, range(1024))
    assert len(rig.core.cache.pools[1]._idle) == 8 + 4 * 8
    assert turn(rig, [*range(1000), -1]) == 960


def test_a_step_is_one_pass_however_many_checkpoints_it_leaves():
    rig, copies = Rig(recurrent=40, max_num_batched_tokens=50), []
    rig.core.cache._copy = lambda order: copies.append(order) or rig.copy(order)
    turn(rig, range(96), max_tokens=12)
    assert {step.service_seconds for step in rig.reports} == {0.25}
    assert not copies
    assert [turn(rig, [*range(end), -1]) for end in (8, 48, 56, 96)] == [8, 48, 56, 96]


def test_a_small_pool_gets_a_pass_s_last_checkpoints_and_spares_a_session_s():
    rig = Rig(recurrent=5, max_num_batched_tokens=100)
    turn(rig, [1] * 8, session_id="s")
    turn(rig, range(60))
    assert (turn(rig, [*range(50), -1]), turn(rig, [1] * 9)) == (48, 8)


def test_an_exact_repeat_is_a_step_of_its_own_under_a_policy_that_allows_no_prefill(rig):
    rig.add([5], max_tokens=9)
    rig.step()
    rig.plan = lambda view: StepPlan(prefill_token_limit=0)
    rig.add([6])
    ticket = rig.add(PROMPT)
    step = rig.step()
    assert (step.kind, step.decode_tokens, step.prefill_tokens) == ("restore", 0, {})
    [output] = rig.outputs[ticket]
    assert (output.cached_tokens, output.token_ids) == (21, [next_token(PROMPT)])


def test_a_repeat_passes_a_blocked_head_and_waits_when_it_has_no_slot(rig):
    rig.add([5], max_tokens=9)
    rig.step()
    rig.add([7] * 64 * BLOCK, max_tokens=0)
    rig.add(PROMPT)
    assert [rig.step().kind for _ in range(2)] == ["restore", "decode"]
    for _ in range(4):
        rig.add(PROMPT, max_tokens=4)
    assert [rig.step().kind for _ in range(3)] == ["restore", "decode", "decode"]


def test_a_flood_of_repeats_does_not_stop_a_stream(rig):
    stream = rig.add([5], max_tokens=3)
    for _ in range(6):
        rig.add(PROMPT)
        rig.step()
    assert len(rig.outputs[stream]) == 3
    assert [name for step in rig.reports for name in step.prefill_tokens] == [str(stream)]


def test_a_session_keeps_its_checkpoint_when_others_turn_the_pool_over():
    rig = Rig(blocks=24, recurrent=8)
    turn(rig, PROMPT, session_id="s")
    turn(rig, [1] * 21)
    for token in range(100, 110):
        turn(rig, [token] * 21)
    assert (turn(rig, [*PROMPT, 0]), turn(rig, [1] * 22)) == (21, 0)


def bits(outputs):
    return [(output.token_ids, output.logprobs) for output in outputs]


def ask(prompt, **fields):
    return request(prompt, **{"max_tokens": 2, "seed": 1, "logprobs": 2} | fields)


@pytest.fixture(scope="module", params=["qwen3_5", "qwen4_exp", "gemma4", "qwen3_moe"])
def family(request):
    return request.param


@pytest.mark.slow_after(2)
def test_the_bits_are_the_same_wherever_the_cached_prefix_ends(tiny_checkpoint, family):
    """ik_llama.cpp#2460. An end of text, where n-gram history restarts, lies on the way."""
    prompt = [*random_prompt(30), 2, *random_prompt(39)]
    [expected] = Engine(tiny_checkpoint(family), enable_prefix_caching=False).run(ask(prompt))
    engine = Engine(tiny_checkpoint(family), threads=1)
    recurrent = family in ("qwen3_5", "qwen4_exp")
    for end in range(1, len(prompt) + 1):
        engine.run(ask(prompt[:end], cache_salt=str(end)))
        [outputs] = engine.run(ask(prompt, cache_salt=str(end)))
        assert bits(outputs) == bits(expected)
        assert outputs[0].cached_tokens >= (end if recurrent else end - end % 32)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen4_exp"])
def test_the_bits_are_the_same_from_a_checkpoint_within_a_pass(tiny_checkpoint, family):
    prompt = random_prompt(200)
    engine = Engine(tiny_checkpoint(family))
    alone = Engine(tiny_checkpoint(family), enable_prefix_caching=False)
    engine.run(ask(prompt[:5]), ask(prompt))
    for end, hit in (64, 64), (140, 128), (192, 192):  # The first and the last are restores.
        [outputs] = engine.run(ask(prompt[:end]))
        assert outputs[0].cached_tokens == hit
        assert bits(outputs) == bits(alone.run(ask(prompt[:end]))[0])


class Wire:
    """A connector between two engines in this process, which copies the leased blocks."""

    def __init__(self, engine):
        self.caches = dict(
            zip(
                (g.name for g in engine.worker.layout.groups),
                engine.worker.runner._caches,
                strict=True,
            )
        )
        self.sent = None
        engine.core.transfers.connectors["wire"] = self
        engine.core.transfers._start = self.start

    def wants_export(self, request):
        return not self.sent

    def export(self, request, lease):
        self.taken = {name: self.caches[name][ids].clone() for name, ids in lease.block_ids.items()}
        return Export()

    def match(self, request):
        return len(request.request.prompt_token_ids) - 1 if self.sent else 0

    def load(self, request, lease):
        return Load(ticket=b"", timeout_seconds=60, required=True)

    def forget(self, request, failure):
        pass

    def start(self, order):
        for name, ids in order.lease.block_ids.items():
            self.caches[name][ids] = self.sent[name][len(self.sent[name]) - len(ids) :]
        (done := Future()).set_result(None)
        return [done]


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.slow_after(2)
def test_the_bits_are_the_same_through_a_prefill_and_a_decode_engine(
    tiny_checkpoint, family, caching
):
    folder = tiny_checkpoint(family)
    alone = Engine(folder, enable_prefix_caching=False)
    prefill, decode = (Engine(folder, enable_prefix_caching=caching) for _ in range(2))
    sender, receiver = Wire(prefill), Wire(decode)
    for length in 2, 32, 33, 34, 65, 100:
        prompt = random_prompt(100)[:length]
        prefill.run(ask(prompt, max_tokens=1))
        receiver.sent = sender.taken
        [outputs] = decode.run(ask(prompt))
        assert bits(outputs) == bits(alone.run(ask(prompt))[0])
        assert outputs[0].cached_tokens >= length - 1
    assert decode.metrics.value("kv_loaded_tokens_total") >= 99
