"""The core without a model."""

import random

import pytest

from hookspecs import StepPlan
from host.engine.blocks import BlockPool
from support.rig import BLOCK, Rig, next_token, some_windows


def wild_plan(rng):
    def plan(view):
        if rng.random() < 0.05:
            raise ValueError("a bug")
        limits = [rng.choice([None, 0, 1, 3, 100]) for _ in range(3)]
        return StepPlan(
            run_decodes=rng.random() < 0.7,
            prefill_token_limit=limits[0],
            max_prefills=limits[1],
            chunk_token_limit=limits[2],
            prefill_order=rng.sample(list(view.prefills), rng.randint(0, len(view.prefills))),
        )

    return plan


@pytest.mark.parametrize("seed", range(300))
@pytest.mark.slow_after(40)
@pytest.mark.exhaustive_after(150)
def test_nothing_leaks_and_every_request_ends_rightly(seed):
    rng = random.Random(seed)
    blocks, seqs = rng.randint(3, 24), rng.randint(1, 8)
    rig = Rig(
        blocks,
        plan=wild_plan(rng) if seed % 2 else None,
        recurrent=rng.randint(2, 20) if seed % 5 < 2 else 0,
        max_num_seqs=seqs,
        max_num_batched_tokens=rng.randint(seqs, 30),
        session_ttl=10,
        max_sessions=3,
        enable_prefix_caching=seed % 7 != 0,
        **some_windows(rng, blocks) if seed >= 150 else {},
    )
    stems = [rng.choices(range(5), k=blocks * BLOCK) for _ in range(3)]
    asked, aborted = [], set()
    for _ in range(250):
        action = rng.random()
        if action < 0.25:
            length = rng.randint(1, blocks * BLOCK - 1)
            prompt = [*rng.choice(stems)[: length - 1], rng.randrange(5)]
            if asked and rng.random() < 0.3:  # A repeat, or the next turn of a conversation.
                prompt = [*(before := rng.choice(asked)[0]), next_token(before), 1]
                prompt = prompt[: min(len(before) + rng.randrange(3), blocks * BLOCK - 1)]
                length = len(prompt)
            fields = {
                "max_tokens": rng.randint(0, blocks * BLOCK - length),
                "stop_token_ids": [0] if rng.random() < 0.2 else [],
                "prompt_logprobs": rng.choice([None, None, 0]),
            }
            session = {"session_id": rng.choice([None, *"abcd"]), "session_final": action < 0.02}
            rig.add(prompt, **session, priority=rng.choice([0, 0, 0, -1, 1]), **fields)
            asked.append((prompt, fields))
        elif action < 0.32 and asked:
            ticket = rng.randrange(len(asked))  # It may have ended, or been aborted before.
            rig.core.abort(ticket)
            aborted.add(ticket)
            rig.check_books()
        elif action < 0.33:
            rig.core.cache.forget_prefixes()
        elif action < 0.34:
            rig.core.end_session("a")
        elif rig.core.num_active:
            rig.step()
    rig.drain(20_000)

    assert rig.core.cache.usage == 0
    assert (
        rig.metrics.value("num_requests_running") == rig.metrics.value("num_requests_waiting") == 0
    )
    for ticket, (prompt, fields) in enumerate(asked):
        expected = []
        while len(expected) < fields["max_tokens"] and not set(expected[-1:]) & {
            *fields["stop_token_ids"]
        }:
            expected.append(next_token(prompt + expected))
        outputs = rig.outputs[ticket]
        tokens = [token for output in outputs for token in output.token_ids]
        assert tokens == (expected[: len(tokens)] if ticket in aborted else expected)
        if ticket not in aborted:
            assert [bool(o.finish_reason) for o in outputs] == [False] * (len(outputs) - 1) + [True]
            if fields["prompt_logprobs"] is not None:
                assert [p.logprob for p in outputs[0].prompt_logprobs] == list(
                    range(len(prompt) - 1)
                )


def test_a_double_free_is_caught():
    pool = BlockPool(2)
    blocks = pool.take(1)
    pool.release(blocks)
    with pytest.raises(RuntimeError, match="freed twice"):
        pool.release(blocks)


def test_decodes_ride_along_with_chunks_of_a_long_prompt():
    rig = Rig()
    rig.add([1], max_tokens=9)
    first = rig.step()
    rig.add(range(40))
    steps = [first] + [rig.step() for _ in range(4)]
    assert [
        (s.kind, s.decode_tokens, s.prefill_tokens, s.prefill_starts, s.contended) for s in steps
    ] == [
        ("prefill", 0, {"0": 1}, {"0": 0}, False),
        ("mixed", 1, {"1": 15}, {"1": 0}, True),
        ("mixed", 1, {"1": 15}, {"1": 15}, True),
        ("mixed", 1, {"1": 10}, {"1": 30}, True),
        ("decode", 1, {}, {}, False),
    ]
    assert {step.service_seconds for step in steps} == {0.25}


def test_priority_beats_both_arrival_and_the_policy():
    rig = Rig(plan=lambda view: StepPlan(prefill_order=view.prefills[::-1], max_prefills=1))
    for token, priority in enumerate([0, 0, -1, 1]):
        rig.add([token], priority=priority)
    rig.drain()
    assert [name for report in rig.reports for name in report.prefill_tokens] == list("2103")


@pytest.mark.parametrize("budget", [1, 16])
def test_an_urgent_request_preempts_and_an_equal_one_waits(budget):
    rig = Rig(max_num_seqs=1, max_num_batched_tokens=budget)
    rig.add([1], max_tokens=9)
    rig.step()
    rig.add([2])
    waited = rig.step()
    assert (waited.kind, waited.contended) == ("decode", False)
    rig.add([3], priority=-1)
    assert rig.step().prefill_tokens == {"2": 1}
    assert rig.metrics.value("num_preemptions_total") == 1


def test_a_request_that_could_preempt_counts_as_contending():
    rig = Rig(max_num_seqs=1, plan=lambda view: StepPlan(prefill_token_limit=0))
    rig.add([1], max_tokens=9)
    rig.step()
    rig.add([2], priority=-1)
    report = rig.step()
    assert (report.kind, report.decode_context, report.contended) == ("decode", 1, True)


def test_small_requests_do_not_pass_a_large_one_that_waits_for_blocks():
    rig = Rig(blocks=4)
    rig.add([1], max_tokens=3)
    rig.step()
    rig.add(range(15))
    rig.add([2])
    rig.drain()
    assert [name for report in rig.reports for name in report.prefill_tokens] == list("012")


def test_a_prefix_that_arrives_several_times_at_once_is_computed_once():
    rig = Rig(max_num_batched_tokens=100)
    for _ in range(3):
        rig.add(range(21))
    rig.add(range(21), cache_salt="another tenant")
    rig.drain()
    assert [outputs[0].cached_tokens for outputs in rig.outputs] == [0, 20, 20, 0]
    assert rig.metrics.value("prefix_cache_hits_total") == 40
    assert rig.metrics.value("prefix_cache_queries_total") == 84


def test_eviction_takes_the_end_of_the_oldest_prefix():
    rig = Rig(blocks=6)
    for prompt in [1] * 9, [2] * 9, [3] * 9, [2] * 9, [1] * 9:
        rig.add(prompt)
        rig.drain()
    assert [outputs[0].cached_tokens for outputs in rig.outputs] == [0, 0, 0, 8, 4]


@pytest.mark.parametrize(
    ("plan", "reason"),
    [
        (lambda view: 1 / 0, "error"),
        (lambda view: None, "error"),
        (lambda view: StepPlan(prefill_token_limit=2.5), "error"),
        (lambda view: StepPlan(max_prefills=-1), "error"),
        (lambda view: StepPlan(prefill_order=["0"]), "error"),
        (lambda view: StepPlan(prefill_order=(1 / 0 for _ in "x")), "error"),
        (lambda view: view.prefills.clear(), "error"),
        (lambda view: setattr(view.prefills[0], "computed_tokens", 5), "error"),
        (lambda view: StepPlan(prefill_token_limit=0), "empty"),
    ],
)
def test_a_bad_plan_is_counted_and_replaced(plan, reason, caplog):
    rig = Rig(plan=plan)
    rig.add(range(20))
    rig.drain()
    assert [report.prefill_tokens for report in rig.reports] == [{"0": 16}, {"0": 4}]
    assert rig.metrics.value("scheduler_plan_fallbacks_total", reason=reason) == 2
    assert len(caplog.records) == (reason == "error")
