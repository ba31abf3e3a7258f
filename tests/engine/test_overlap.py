"""Steps that are launched ahead, and decodes that are padded, give what the plain loop gives."""

import random
from concurrent.futures import Future
from copy import deepcopy
from types import SimpleNamespace

import msgspec
import pytest
import torch

from hookspecs import Export, Load
from host.ops.native import NativeOps
from host.worker.captured import buckets
from host.worker.orders import Pass
from support import Engine, random_prompt, request
from support.rig import Rig, some_windows


class Queue:
    """A device for a rig: it runs steps in order, and only once somebody waits for one."""

    def __init__(self, rig):
        self.rig, self.waiting, self.picked, self.ahead = rig, [], [], 0
        rig.launch = self.launch
        rig.core.enable_overlap()

    def launch(self, chunks):
        self.ahead += chunks[0].follows is not None
        # A worker reads these at the launch, and the sequences change them later.
        self.waiting.append(own := deepcopy([(c.tokens, c.block_ids) for c in chunks]))

        def wait():
            assert self.waiting.pop(0) is own
            filled = [
                msgspec.structs.replace(
                    chunk,
                    tokens=tokens + ([] if chunk.follows is None else [self.picked[chunk.follows]]),
                    block_ids=tables,
                )
                for chunk, (tokens, tables) in zip(chunks, own, strict=True)
            ]
            results = self.rig.run(filled)
            self.picked = [result.token for result in results]
            return results

        return wait


class Store:
    """A connector and its transport. It has the first half of the prompts that begin with 0."""

    def __init__(self, rig, queue):
        self.rig, self.queue, self.prompts = rig, queue, {}
        rig.core.transfers.connectors["store"] = rig.transports["store"] = self

    def match(self, view):
        prompt = view.request.prompt_token_ids
        return len(prompt) // 2 if prompt[0] == 0 else 0

    def wants_export(self, view):
        return view.request.prompt_token_ids[0] == 1

    def load(self, view, lease):
        self.prompts[lease.id] = list(view.request.prompt_token_ids)
        return Load(ticket=b"", timeout_seconds=1e9)

    def export(self, view, lease):
        return Export(extensions={"tokens": lease.end_token})

    def forget(self, view, failure):
        pass

    def start(self, order):
        assert not (self.queue and self.queue.waiting), "a step may still write to these blocks"
        lease = order.lease
        for slot, at in self.rig.leased(lease):
            self.rig.slots[slot] = self.prompts[lease.id][: at + 1]
        done = Future()
        done.set_result(None)
        return [done]


def simulate(seed, overlapped):
    rng = random.Random(seed)
    blocks, recurrent = rng.randint(6, 12), 8 if seed % 10 == 0 else 0
    windows = some_windows(rng, blocks, leased=True) if seed >= 100 else {}
    limits = {"max_num_seqs": rng.randint(1, 4), "max_sessions": 2}
    rig = Rig(blocks, recurrent=recurrent, **windows, **limits)
    queue = Queue(rig) if overlapped else None
    if not recurrent:
        Store(rig, queue)
    stems, cut = [rng.choices(range(5), k=12) for _ in range(3)], set()
    for _ in range(150):
        action = rng.random()
        if action < 0.1:
            rig.add(
                rng.choice(stems)[: rng.randint(1, 12)],
                max_tokens=rng.randint(1, 12),
                stop_token_ids=rng.choice([[], [0]]),
                presence_penalty=float(rng.random() < 0.1),
                priority=rng.choice([0, 0, -1]),
                session_id=rng.choice([None, "a", "b"]),
            )
        elif action < 0.13 and rig.outputs:
            cut.add(ticket := len(rig.outputs) - 1)
            rig.core.abort(ticket)
        elif action < 0.16:
            assert not rig.core.step(frozen=True)
            assert not rig.core.take_outputs()
        elif action < 0.17:
            rig.core.cache.forget_prefixes()
        else:
            rig.step()
    rig.drain()
    rig.step()
    assert rig.core.cache.usage == 0
    assert not (queue and (queue.waiting or (recurrent and queue.ahead)))
    replies = [
        [(output.token_ids, output.finish_reason, output.extensions) for output in outputs]
        for ticket, outputs in enumerate(rig.outputs)
        if ticket not in cut
    ]
    return replies, queue and queue.ahead, rig.metrics.value("num_preemptions_total")


def test_whatever_happens_between_steps_the_replies_are_the_plain_loops():
    ahead = preemptions = 0
    for seed in range(120):
        replies, steps, preempted = simulate(seed, overlapped=True)
        assert replies == simulate(seed, overlapped=False)[0], seed
        ahead, preemptions = ahead + steps, preemptions + preempted
    assert ahead > 1000
    assert preemptions > 50


def test_reports_leave_out_the_time_in_the_queue_and_in_a_pause():
    rig = Rig()
    queue = Queue(rig)
    rig.add([1, 2], max_tokens=6)
    for _ in range(3):
        rig.step()
    assert queue.waiting
    rig.core.step(frozen=True)
    rig.clock.advance(100)
    rig.drain()
    assert [(r.step_id, r.decode_context, r.service_seconds) for r in rig.reports[1:]] == [
        (step, step, 0.25) for step in range(2, 7)
    ]
    assert not queue.waiting  # No step was launched past the last token.


def test_a_new_prompt_waits_for_one_step_at_most():
    rig = Rig()
    Queue(rig)
    rig.add([1], max_tokens=20)
    for _ in range(3):
        rig.step()
    rig.add([2])
    assert [rig.step().kind for _ in range(2)] == ["decode", "mixed"]


@pytest.fixture
def padded(monkeypatch, tiny_checkpoint):
    """Makes engines whose kernels are exact, and whose loop is a GPU's. `sizes` are the steps'."""
    sizes = []

    def capture(_, step):
        return lambda: sizes.append(len(logits := step())) or logits

    def make(family="llama", **options):
        with monkeypatch.context() as patch:
            like_a_gpu = {"captures_each_size_to": 0, "overlaps": True, "capture": capture}
            for name, value in like_a_gpu.items():
                patch.setattr(NativeOps, name, value)
            engine = Engine(tiny_checkpoint(family), **options)
        engine.core.enable_overlap()
        return engine

    return SimpleNamespace(engine=make, sizes=sizes)


SAMPLING = [
    {"temperature": 0},
    {"top_p": 0.9, "top_k": 50, "logit_bias": {5: 2.0}},
    {"stop_token_ids": range(0, 259, 5), "min_tokens": 6},
    {"stop_token_ids": range(0, 259, 20), "prompt_logprobs": 1, "session_id": "a"},
    {"repetition_penalty": 1.5, "max_tokens": 7},
    {"frequency_penalty": 2.0, "temperature": 0, "max_tokens": 9},
    {"logprobs": 2, "max_tokens": 5},
]
ON_THE_DEVICE = [
    {"logprobs": 2},
    {"logprobs": 0, "logprobs_mode": "processed_logprobs", "top_k": 9},
    {"allowed_token_ids": [5, 6, 7], "stop_token_ids": [7], "min_tokens": 8},
]


@pytest.mark.parametrize(("seed", "family"), list(enumerate(["llama", "gemma4"] * 2)))
@pytest.mark.slow_after(2)
def test_a_real_model_gives_the_same_bits(padded, tiny_checkpoint, seed, family):
    rng = random.Random(seed)
    requests = [
        request(
            random_prompt(33) + random_prompt(rng.randint(0, 30), index),
            **{"max_tokens": rng.randint(10, 50), "seed": index} | SAMPLING[index % 7],
        )
        for index in range(9)
    ]
    options = {"max_num_seqs": 6, "kv_cache_tokens": 256 if seed < 2 else 2048}
    plain, ours = Engine(tiny_checkpoint(family), **options), padded.engine(family, **options)
    assert not plain.worker.overlaps
    for _ in range(2):  # The second time, from the prefix cache.
        expected, found = (
            [[msgspec.structs.replace(o, cached_tokens=0) for o in own] for own in e.run(*requests)]
            for e in (plain, ours)
        )
        assert found == expected
    assert {1, 2, 4} <= set(padded.sizes) <= {1, 2, 4, 6}
    assert seed >= 2 or ours.metrics.value("num_preemptions_total")


def test_logprobs_and_allowed_tokens_are_launched_ahead_with_the_same_bits(padded, tiny_checkpoint):
    requests = [
        request(random_prompt(9, seed), max_tokens=20, seed=seed, **fields)
        for seed, fields in enumerate(ON_THE_DEVICE)
    ]
    engine, ahead = padded.engine(), []
    launch = engine.executor.launch
    engine.executor.launch = lambda chunks: ahead.append(chunks[0].follows) or launch(chunks)
    assert engine.run(*requests) == Engine(tiny_checkpoint()).run(*requests)
    assert ahead == [None, None, *[0] * 18]


def test_new_weights_do_not_meet_a_step_of_the_old(padded, tiny_checkpoint):
    engine, asked = padded.engine(), request(random_prompt(40), max_tokens=9, seed=1)
    engine.core.add(7, asked)
    for _ in range(3):
        engine.core.step()
    update = engine.worker._weights.new_update()
    update.add_folder(tiny_checkpoint(seed=1))
    engine.core.interrupt()
    assert engine.core.take_outputs()[7].finish_reason == "abort"
    engine.core.cache.forget_prefixes()
    update.load()
    assert engine.run(asked) == Engine(tiny_checkpoint(seed=1)).run(asked)


def test_buckets_end_at_the_most_sequences():
    assert [buckets(n) for n in (1, 3, 40)] == [[1], [1, 2, 3], [1, 2, 4, 8, 16, 32, 40]]
    assert buckets(1000)[-2:] == [240, 256]


@pytest.mark.parametrize(
    ("position", "table"), [(32, [0]), (64, [0, 1, 2]), (0, [4]), (0, [-1]), (0, [0, 1, 2])]
)
def test_a_step_that_does_not_fit_the_buffers_is_caught(padded, position, table):
    engine = padded.engine(kv_cache_tokens=128, max_model_len=64, max_num_seqs=1)
    with pytest.raises(RuntimeError, match=r"beyond its blocks|do not fit"), torch.inference_mode():
        engine.worker.runner.follow(Pass([1], [(position, 1)], [[table]], [[0]]))
