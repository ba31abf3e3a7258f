from collections import Counter
from dataclasses import dataclass

from hookhost_fair_share import FairPolicy
from hookspecs import GenerateRequest, SamplingParams, StepReport

BUDGET = 100


@dataclass(eq=False)
class Request:
    request: GenerateRequest
    remaining_tokens: int


class Queues:
    """Gives each step's budget to the prompt that the policy puts first."""

    token_budget = BUDGET

    def __init__(self, decode_weight=2):
        self.prefills, self.decoding, self.served, self.sizes = [], [], Counter(), []
        self.policy = FairPolicy(decode_weight, self.sizes.append)
        self.added = 0

    def add(self, session, tokens=BUDGET, salt=None):
        self.added += 1
        request = GenerateRequest(
            request_id=str(self.added),
            prompt_token_ids=[],
            sampling=SamplingParams(),
            session_id=session,
            cache_salt=salt,
        )
        (self.prefills if tokens else self.decoding).append(Request(request, tokens))

    def run(self, steps):
        for _ in range(steps):
            chunks = {}
            for first in self.policy.plan(self).prefill_order[:1]:
                chunks[first.request.request_id] = BUDGET
                self.served[first.request.session_id] += BUDGET
                first.remaining_tokens -= BUDGET
                if not first.remaining_tokens:
                    self.prefills.remove(first)
            report = StepReport(
                step_id=0,
                kind="mixed",
                decode_tokens=len(self.decoding),
                prefill_tokens=chunks,
                service_seconds=1,
                contended=True,
            )
            self.policy.observe(report)


def test_many_requests_get_a_session_no_more_than_one_does():
    queues = Queues()
    for _ in range(50):
        queues.add("many")
    queues.add("one", 5000)
    queues.run(20)
    assert queues.served == {"many": 1000, "one": 1000}


def test_one_id_under_two_salts_is_two_sessions():
    queues = Queues()
    for session, salt in ("twin", "a"), ("twin", "b"), ("single", "a"):
        queues.add(session, 5000, salt)
    queues.run(30)
    assert queues.served == {"twin": 2000, "single": 1000}


def test_generated_tokens_are_charged_at_their_weight():
    queues = Queues(decode_weight=25)
    for _ in range(2):
        queues.add("streaming", 0)
    queues.add("streaming", 10_000)
    queues.add("other", 10_000)
    queues.run(40)
    assert queues.served == {"streaming": 1000, "other": 3000}


def test_a_quiet_session_saves_up_for_no_monopoly():
    queues = Queues(decode_weight=0)
    queues.add("quiet", 0)
    queues.add("busy", 100_000)
    queues.run(200)
    queues.served.clear()
    queues.add("quiet", 100_000)
    queues.run(10)
    assert queues.served["busy"] >= 3 * BUDGET


def test_a_stream_of_new_sessions_starves_no_old_one_and_leaves_nothing_behind():
    queues = Queues()
    queues.add("old", 500)
    for number in range(200):
        queues.add(f"new {number}")
        queues.run(1)
    assert queues.served["old"] == 500
    queues.run(10)
    assert max(queues.sizes) <= 7
    assert queues.sizes[-1] == 0
