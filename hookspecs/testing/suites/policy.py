"""What every scheduling policy must do."""

import itertools
import random
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, ClassVar

import pytest

from hookspecs.testing import FakeEngine, FakeRequest, FakeScheduler, Server, call_hook, load_plugin
from hookspecs.testing.suites.base import ASKED, PROMPTS, ServerSuite, answers, require_no_error

SLOTS = 16
SHORT, LONG = 40, 3000


class PolicySuite(ServerSuite):
    """It starves nothing, changes no output, and is never replaced by the default plan."""

    patience_seconds: ClassVar[float] = 300
    """On the fake clock, how long a request may take under a flood. Alone it takes at most 4."""

    @pytest.fixture
    def scheduler(self, options: Mapping[str, object]) -> Iterator[FakeScheduler]:
        plugin = load_plugin(self.plugin, **options)
        with FakeEngine(max_num_seqs=SLOTS, max_model_len=4096) as engine:
            call_hook(plugin, "host_engine_init", engine=engine)
            policy = call_hook(plugin, "host_scheduling_policy", engine=engine)
            assert policy is not None, "host_scheduling_policy gave no policy"
            yield FakeScheduler(policy, engine)

    def test_short_prompts_do_not_starve_a_long_one(self, scheduler: FakeScheduler) -> None:
        self._flood(scheduler, SHORT, scheduler.add(LONG), "a long prompt among short ones")

    def test_long_prompts_do_not_starve_a_short_one(self, scheduler: FakeScheduler) -> None:
        scheduler.add(LONG)
        self._flood(scheduler, LONG, scheduler.add(SHORT), "a short prompt among long ones")

    def test_prompts_do_not_starve_a_stream(self, scheduler: FakeScheduler) -> None:
        stream = scheduler.add(SHORT, max_tokens=20)
        self._flood(scheduler, LONG, stream, "a stream among prompts")

    def test_streams_do_not_starve_a_prompt(self, scheduler: FakeScheduler) -> None:
        for _ in range(4):
            scheduler.add(SHORT, max_tokens=None)
        scheduler.step()
        prompt = scheduler.add(LONG)
        while not prompt.finished:
            self._step(scheduler, prompt, "a prompt among endless streams")

    def test_every_plan_is_usable_through_bursts_and_aborts(self, scheduler: FakeScheduler) -> None:
        rng = random.Random(0)
        for _ in range(10):
            for _ in range(rng.choice([1, 3, 2 * SLOTS])):
                scheduler.add(
                    rng.choice([1, SHORT, 600]),
                    max_tokens=rng.choice([0, 1, 30]),
                    priority=rng.choice([0, 0, 0, -1, 1]),
                    session_id=rng.choice([None, "a", "b"]),
                )
            while queues := [queue for queue in (scheduler.prefills, scheduler.decoding) if queue]:
                queue = rng.choice(queues)
                if rng.random() < 0.05:
                    scheduler.remove(rng.choice(queue))
                else:
                    self._step(scheduler, queue[0], "a request of a burst")
            scheduler.clock.advance(rng.choice([0, 1000]))

    def test_a_stream_that_was_parked_resumes(self, scheduler: FakeScheduler) -> None:
        """It leaves the queues with no report, and returns as a prompt."""
        stream = scheduler.add(SHORT, max_tokens=30, session_id="slow")
        for _ in range(3):
            scheduler.add(600, max_tokens=5)
        while not stream.finished:
            decoding = stream in scheduler.decoding
            self._step(scheduler, stream, "a stream that was parked")
            if decoding and not stream.finished:
                scheduler.remove(stream)
                if scheduler.prefills or scheduler.decoding:
                    scheduler.step()
                scheduler.put_back(stream)

    def test_a_server_follows_its_plans_and_answers_as_a_plain_one(
        self, server: Server, expected: list[Any]
    ) -> None:
        logged, replaced = len(server.log), _fallbacks(server)
        salt = uuid.uuid4().hex
        for _ in "cold", "cached":
            found = answers(server.complete(PROMPTS, cache_salt=salt, **ASKED))
            assert found == expected, "the outputs differ from a plain server's"
        require_no_error(server.log[logged:])
        assert _fallbacks(server) == replaced, "the host replaced a plan that ran nothing"

    def _flood(self, scheduler: FakeScheduler, length: int, victim: FakeRequest, what: str) -> None:
        """Keep more prompts waiting than a step can take, until the victim has finished."""
        sessions = itertools.cycle([None, "a", "b"])
        while not victim.finished:
            while len(scheduler.prefills) <= SLOTS:
                scheduler.add(length, session_id=next(sessions))
            self._step(scheduler, victim, what)

    def _step(self, scheduler: FakeScheduler, victim: FakeRequest, what: str) -> None:
        waited = scheduler.clock() - victim.arrival_time
        assert waited < self.patience_seconds, (
            f"{what} starves: in {waited:.0f} s, it got {victim.computed_tokens} tokens computed"
        )
        scheduler.step()


def _fallbacks(server: Server) -> float:
    with suppress(KeyError):  # It has no sample before the first.
        return server.metric("scheduler_plan_fallbacks_total")
    return 0
