"""The policy on a fake clock, through the protocol alone."""

import math
import random
from types import SimpleNamespace

import pytest

from hookhost_scheduler_compute_share.options import ShareOptions
from hookhost_scheduler_compute_share.policy import SharePolicy
from hookhost_scheduler_compute_share.share import CATCH_UP_STEPS, Pressure, Turns, steer
from hookspecs import StepPlan, StepReport
from hookspecs.testing import FakeEngine, FakeRequest, FakeScheduler, make_request

VIEW_FIELDS = ("token_budget", "free_sequence_slots", "decoding", "prefills", "begun")


class Engine(FakeScheduler):
    """A machine on which a token costs 4 times more at depth 3,000."""

    def __init__(self, streams=4, slots=32, **options):
        engine = FakeEngine(max_num_seqs=slots)
        self.metrics = engine.metrics
        policy = SharePolicy(ShareOptions(**options), slots, engine.clock, self.metrics)
        super().__init__(policy, engine)
        self.slowdown = lambda: 1
        for number in range(streams):
            endless = make_request([], f"stream {number}", max_tokens=None)
            self.decoding.append(FakeRequest(endless, 0, 1, 128, running=True))

    def add(self, *lengths, priority=0, **fields):
        for length in lengths:
            vars(super().add(length, priority=priority)).update(fields)

    def cost(self, decodes, chunks):
        assert decodes == len(self.decoding)
        seconds = 0.01 + 0.001 * decodes
        seconds += sum(n * (0.001 + 1e-6 * (r.computed_tokens + n / 2)) for r, n in chunks.items())
        return seconds * self.slowdown()

    def run(self, steps):
        return [self.step() for _ in range(steps)]

    def drain(self):
        first = len(self.reports)
        while self.prefills:
            self.step()
            assert len(self.reports) < 100_000
        return self.reports[first:]

    def metric(self, name, **labels):
        return self.metrics.value(f"scheduler_{name}", **labels)

    def billed(self):
        return [self.metric("compute_seconds_total", **{"class": c}) for c in ("prefill", "decode")]


class Device(Engine):
    """`launch` is what any prefill adds to a step, as where only decodes run in a CUDA graph."""

    def __init__(self, decode, token, budget, launch=0, **options):
        super().__init__(**options)
        self.decode, self.token, self.launch, self.token_budget = decode, token, launch, budget

    def cost(self, decodes, chunks):
        return self.decode + self.launch * bool(chunks) + self.token * sum(chunks.values())

    def prefill(self, length):
        """The prompt's chunks, and the share that it got."""
        self.run(5)
        before = self.billed()
        self.add(length)
        chunks = [n for report in self.drain() for n in report.prefill_tokens.values()]
        prefill, decode = (b - a for a, b in zip(before, self.billed(), strict=True))
        return chunks, prefill / (prefill + decode)

    @property
    def overridden(self):
        reported = self.policy.status()["prefill_compute_share_overridden"]
        assert self.metric("prefill_compute_share_overridden") == reported
        return reported


GPU = {"decode": 0.006, "token": 25e-6, "budget": 8192}
SLOW_CPU = {"token": 0.002, "budget": 512}
TIGHT = {"prefill_compute_share": 0.7, "max_decode_gap_ms": 100}


def seconds(reports, *kinds):
    return sum(r.service_seconds for r in reports if not kinds or r.kind in kinds)


# The share


@pytest.mark.parametrize("share", [0.05, 0.2, 0.4, 0.8, 0.95])
@pytest.mark.parametrize("prompts", [[2048], [3000, 3000], [300] * 10])
def test_prefill_gets_its_share_of_contended_time(share, prompts):
    engine = Engine(prefill_compute_share=share)
    engine.run(5)
    engine.add(*prompts)
    reports = engine.drain()
    assert seconds(reports, "mixed") / seconds(reports) == pytest.approx(share, abs=0.01)
    assert engine.billed() == pytest.approx([seconds(reports, "mixed"), seconds(reports, "decode")])


@pytest.mark.parametrize("gap", [None, 100])
@pytest.mark.parametrize("share", [0.2, 0.4, 0.7])
def test_a_fast_device_gets_its_share_without_tiny_steps(share, gap):
    device = Device(**GPU, prefill_compute_share=share, max_decode_gap_ms=gap)
    for _ in range(2):  # From a cold start too.
        chunks, measured = device.prefill(8192)
        assert measured == pytest.approx(share, abs=0.02)
    assert min(chunks) * device.token >= device.decode / 2
    assert not device.overridden


def test_tapering_goes_by_the_time_of_a_step():
    def last_chunk(**costs):
        device = Device(**GPU | costs)
        return [device.prefill(8192) for _ in range(3)][-1][0][-1]

    assert last_chunk(token=0.002) == 32
    assert last_chunk() == 128  # 240 tokens take as long as the rest of the step.
    assert last_chunk(decode=0.024) == last_chunk(launch=0.018) == 512


def test_decode_wins_a_tie_and_no_debt_outlives_contention():
    engine = Engine()
    for _ in range(2):
        engine.add(30)
        assert [report.kind for report in engine.run(3)] == ["decode", "mixed", "decode"]


def test_a_clock_leads_by_at_most_its_last_charge():
    turns = Turns()
    for _ in range(100):
        turns.charge(0.5, 1, 0)
    turns.charge(0.5, 0, 1)
    assert not turns.prefill_is_next
    for _ in range(100):
        turns.charge(0.5, 0, 1)
    assert turns.prefill_is_next
    turns.charge(0.5, 1, 0)
    assert not turns.prefill_is_next


def test_with_no_stream_running_prefill_goes_at_full_speed():
    engine = Engine(streams=0, max_decode_gap_ms=20)
    engine.add(100, 1436)
    assert [r.prefill_tokens for r in engine.drain()] == [
        {"0": 100, "1": 412},
        {"1": 512},
        {"1": 512},
    ]
    assert engine.billed() == [0, 0]


def test_time_spent_queued_behind_another_batch_is_not_billed():
    def run(queued):
        engine = Engine(max_decode_gap_ms=100)
        engine.add(1000)

        def queue():
            engine.clock.advance(queued)
            return 1

        engine.slowdown = queue
        return engine.drain(), engine.billed()

    assert run(queued=5) == run(queued=0)


def test_a_restore_is_not_billed_and_takes_nobody_s_turn():
    def run(interleaved):
        engine = Engine(max_parallel_prefills=2, max_decode_gap_ms=100)
        engine.add(500, 500, 500)
        while engine.prefills:
            engine.step()
            if interleaved:
                fields = {"decode_tokens": 0, "prefill_tokens": {"0": 0}, "service_seconds": 9}
                contended = len(engine.reports) % 2 == 0
                engine.policy.observe(
                    StepReport(step_id=10**6, kind="restore", contended=contended, **fields)
                )
        return engine.reports, engine.billed()

    assert run(interleaved=True) == run(interleaved=False)


def test_a_full_cache_neither_stalls_streams_nor_builds_a_debt():
    engine = Engine()
    engine.add(2000, blocked=True)
    assert {report.decode_tokens for report in engine.run(200)} == {4}
    assert engine.billed() == [0, 0]
    engine.prefills[0].blocked = False
    assert [report.kind for report in engine.run(4)] == ["decode", "mixed", "decode", "decode"]


def test_a_live_change_drops_the_debt_and_null_turns_sharing_off():
    engine = Engine(prefill_compute_share=0.01)
    engine.add(5000)
    engine.run(3)
    assert engine.policy.set_share(0.01, None)["effective_prefill_compute_share"] == 0.01
    assert [report.kind for report in engine.run(3)] == ["decode", "mixed", "decode"]
    engine.policy.set_share(None, None)
    assert {report.kind for report in engine.drain()} == {"mixed"}
    assert engine.metric("prefill_compute_share") == 0


# auto


def test_steering_has_a_dead_band_a_half_life_a_top_speed_and_bounds():
    assert steer(0.7, 1.09, 100, 2) == steer(0.7, 0.91, 100, 2) == 0.7
    target = 0.4 + 0.4 * math.tanh(math.log(1.5))
    assert steer(0.5, 1.5, 2, 2) == pytest.approx((0.5 + target) / 2)
    assert steer(0.2, 1000, 0.5, 2) == pytest.approx(0.225)
    assert steer(0.8, 0.001, 0.5, 0.5) == pytest.approx(0.7)
    assert steer(0.5, 1e9, 1000, 2) == pytest.approx(0.8)
    assert steer(0.5, 1e-9, 1000, 2) == pytest.approx(0.2)


def test_pressures():
    pressure = Pressure()
    pressure.prefilled(100, 1)
    assert not pressure.measured
    pressure.prefilled(100, 6)
    pressure.decoded(10, 0.5)
    assert (pressure.on_decode(10.1), pressure.on_decode(12)) == (1, 4)
    old, nearly_done = FakeRequest(None, 0, 1000), FakeRequest(None, 10, 10)
    assert pressure.on_prefill(12, [old, nearly_done]) == pytest.approx(1 + 2 / (10 * 0.02))


def test_auto_waits_for_both_classes_and_then_rises_as_a_prompt_ages():
    engine = Engine(prefill_compute_share="auto", max_decode_gap_ms=100)
    engine.add(6000)
    engine.clock.advance(100)
    shares = []
    while engine.prefills:
        engine.step()
        shares.append(engine.metric("prefill_compute_share"))
    assert shares[0] == 0.4
    assert shares == sorted(shares)
    assert 0.79 < shares[-1] <= 0.8


def test_auto_falls_while_long_chunks_hold_streams_up_and_sooner_if_responsive():
    def share_after_a_chunk(half_life):
        engine = Engine(prefill_compute_share="auto", prefill_compute_half_life=half_life)
        engine.add(10_000)
        engine.run(2)
        return engine.metric("prefill_compute_share")

    assert 0.2 <= share_after_a_chunk("responsive") < share_after_a_chunk(None) < 0.4


# Lanes


def served(engine, steps):
    return [report.prefill_tokens for report in engine.run(steps)]


def test_one_lane_serves_in_order_of_arrival():
    engine = Engine(streams=0)
    engine.add(1024, 10)
    assert served(engine, 3) == [{"0": 512}, {"0": 512}, {"1": 10}]


def test_lanes_split_the_budget_and_rotate():
    engine = Engine(streams=0, max_parallel_prefills=2)
    engine.add(2000, 2000, 2000)
    assert [list(step) for step in served(engine, 3)] == [["0", "1"], ["2", "0"], ["1", "0"]]
    engine.add(12)
    assert served(engine, 1) == [{"3": 12, "2": 500}]


def test_priority_comes_before_turns():
    engine = Engine(streams=0, max_parallel_prefills=2, prefill_policy="decode-aware")
    engine.add(10, 2000)
    engine.add(3000, 3000, priority=-1)
    assert served(engine, 3) == [{"2": 256, "3": 256}] * 3


def test_a_prompt_without_room_hands_its_lane_to_one_that_has_begun():
    engine = Engine(streams=0, max_parallel_prefills=2)
    engine.add(2000, 2000)
    engine.step()
    engine.add(2000, blocked=True)
    engine.add(2000)
    assert served(engine, 2) == [{"0": 256, "1": 256}] * 2


def test_prompts_without_a_slot_do_not_shape_the_split():
    engine = Engine(streams=0, slots=2, max_parallel_prefills=2)
    engine.add(2000, 2000, 10, 10)
    assert served(engine, 2) == [{"0": 256, "1": 256}] * 2


@pytest.mark.parametrize(("streams", "first"), [(2, "3"), (3, "0")])
def test_decode_aware_favours_the_nearest_prompt_only_below_the_target(streams, first):
    options = {"prefill_policy": "decode-aware", "decode_refill_target": 3}
    engine = Engine(streams, max_parallel_prefills=2, prefill_compute_share=None, **options)
    engine.add(5000, 5000, 5000, 900)
    assert next(iter(served(engine, 1)[0])) == first


@pytest.mark.parametrize(
    "options", [{}, {"max_parallel_prefills": 4, "prefill_policy": "decode-aware"}]
)
def test_the_work_of_a_step_does_not_grow_with_the_queue(options):
    class Counted(FakeRequest):
        reads = 0

        def __getattribute__(self, name):
            Counted.reads += 1
            return super().__getattribute__(name)

    def reads(waiting):
        engine = Engine(1, max_decode_gap_ms=100, prefill_compute_share="auto", **options)
        engine.prefills += [
            Counted(make_request([], str(n), max_tokens=1), 0, 2000) for n in range(waiting)
        ]
        reports = engine.run(4)
        view = SimpleNamespace(**{name: getattr(engine, name) for name in VIEW_FIELDS})
        engine.policy.set_share("auto", None)
        engine.policy.plan(view)
        Counted.reads = 0
        engine.policy.observe(reports[0])
        assert engine.policy.plan(view) != StepPlan(prefill_token_limit=0)
        engine.policy.observe(reports[1])
        return Counted.reads

    assert reads(1000) == reads(10_000) > 0


# The gap


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("warm", [0, 50])
def test_chunks_shrink_with_depth_and_keep_the_gap_from_a_cold_start(lanes, warm):
    engine = Engine(prefill_compute_share=0.7, max_decode_gap_ms=100, max_parallel_prefills=lanes)
    engine.run(warm)
    engine.add(4000, 4000)
    reports = engine.drain()
    assert max(report.service_seconds for report in reports) <= 0.1
    assert engine.metric("decode_gap_misses_total") == 0
    sizes = [sum(r.prefill_tokens.values()) for r in reports if r.kind == "mixed"]
    assert max(sizes) > 3 * sizes[-5] > 30

    alone = Engine(streams=0)
    alone.add(4000, 4000)
    assert seconds(reports) / seconds(alone.drain()) == pytest.approx(1 / 0.7, rel=0.05)


@pytest.mark.parametrize("decode_ms", range(16, 42, 2))
def test_the_share_holds_or_the_target_is_reported_to_override_it(decode_ms, caplog):
    device = Device(decode_ms / 1000, **SLOW_CPU, **TIGHT)
    _, measured = device.prefill(2048)
    reachable = 1 - decode_ms / 90
    assert measured == pytest.approx(min(0.7, reachable), abs=0.02)
    assert device.metric("decode_gap_misses_total") == 0
    status = device.policy.status()
    assert status["reachable_prefill_compute_share"] == pytest.approx(reachable, abs=0.01)
    assert device.overridden == len(caplog.messages) == (reachable < 0.69)


def test_an_override_ends_with_its_cause_and_is_logged_once_for_each_setting(caplog):
    device = Device(0.03, **SLOW_CPU, **TIGHT)
    for device.decode in 0.03, 0.02, 0.03:
        device.run(300)  # Only decode steps tell whose time has changed.
        device.prefill(2048)
        assert device.overridden == (device.decode == 0.03)
    [line] = caplog.messages
    assert "--max-decode-gap-ms 100 overrides the prefill compute share of 0.7" in line
    for share, overridden in (0.6, False), (None, False), (0.8, True):
        device.policy.set_share(share, None)
        device.prefill(200)
        assert device.overridden == overridden
    assert len(caplog.messages) == 2


def test_prompts_that_do_not_fill_a_step_are_not_taken_for_an_override():
    device = Device(0.02, **SLOW_CPU, **TIGHT)
    assert all(device.prefill(20)[1] < 0.6 for _ in range(30))
    assert not device.overridden


def test_an_override_is_made_up_for_only_briefly():
    turns = Turns()
    for _ in range(1000):
        turns.charge(0.5, 0.5, 1)
    steps = 0
    while turns.prefill_is_next:
        turns.charge(0.5, 2, 1)
        steps += 1
    assert steps == CATCH_UP_STEPS


def test_a_prompt_that_turns_out_to_be_cached_deep_keeps_the_gap():
    engine = Engine(max_decode_gap_ms=100)
    engine.add(3000)
    engine.drain()
    engine.add(20)
    engine.add(8000, cached=7000)
    assert max(report.service_seconds for report in engine.drain()) <= 0.1


@pytest.mark.parametrize("seed", range(20))
def test_the_gap_holds_on_a_noisy_machine_whose_speed_drifts(seed):
    rng = random.Random(seed)
    engine = Engine(prefill_compute_share=0.7, max_decode_gap_ms=100)
    phase = rng.uniform(0, math.tau)
    engine.slowdown = lambda: 1.4 ** math.sin(phase + engine.clock() / 3) * rng.uniform(0.85, 1.15)
    engine.run(20)
    engine.add(2048, 2048, 2048)
    lengths = sorted(r.service_seconds for r in engine.drain() if r.kind == "mixed")
    assert lengths[-1] < 0.15
    assert lengths[len(lengths) // 2] > 0.07


def test_what_is_known_about_prefill_survives_a_long_time_without_any():
    engine = Engine(max_decode_gap_ms=100)
    engine.add(2000)
    engine.drain()
    engine.run(5000)
    engine.add(2000)
    mixed = [r.service_seconds for r in engine.drain() if r.kind == "mixed"]
    assert all(0.08 < length <= 0.1 for length in mixed[2:-8])


def test_prefill_advances_under_an_impossible_target_and_metrics_say_so():
    engine = Engine(max_decode_gap_ms=1)
    engine.add(300)
    reports = engine.drain()
    assert engine.metric("decode_gap_unreachable") == 1
    assert engine.metric("decode_gap_misses_total") == len(reports) < 200
    assert max(report.service_seconds for report in reports[10:]) < 1.3 * 0.014


@pytest.mark.parametrize(("gap", "least", "most"), [(50, 25, 31), (10, 0, 0)])
def test_drafts_keep_to_the_target_and_are_billed_to_decode(gap, least, most):
    """Four streams take 14 ms, and each drafted token 1 ms more."""
    engine = Engine(max_decode_gap_ms=gap)
    for step in range(300):
        limit = engine.policy.plan(engine).draft_token_limit
        drafts = limit * (step % 3) // 2
        report = StepReport(
            step_id=step,
            kind="decode",
            decode_tokens=4,
            decode_context=512,
            draft_tokens=drafts,
            prefill_tokens={},
            service_seconds=0.014 + 0.001 * drafts,
            contended=True,
        )
        engine.policy.observe(report)
    assert least <= limit <= most
    prefill, decode = engine.billed()
    assert prefill == 0 < decode
