from collections import Counter

from hookspecs.testing import FakeEngine, FakeScheduler, call_hook, load_plugin

CHUNK = 100


class Queues(FakeScheduler):
    """Beside the streams of these sessions, each step has room for `CHUNK` prompt tokens."""

    def __init__(self, *streams, **options):
        engine = FakeEngine(max_num_batched_tokens=CHUNK + len(streams))
        plugin = load_plugin("fair_share", **options)
        super().__init__(call_hook(plugin, "host_scheduling_policy", engine=engine), engine)
        self.metrics = engine.metrics
        for session in streams:
            self.add(1, max_tokens=None, session_id=session)
        if streams:
            self.step()

    def serve(self, steps):
        """The prompt tokens that each session gets."""
        sessions = {one.request.request_id: one.request.session_id for one in self.prefills}
        served = Counter()
        for _ in range(steps):
            for name, tokens in self.step().prefill_tokens.items():
                served[sessions[name]] += tokens
        return served

    def accounts(self):
        return self.metrics.value("fair_share_sessions")


def test_many_requests_get_a_session_no_more_than_one_does():
    queues = Queues()
    for _ in range(50):
        queues.add(CHUNK, session_id="many")
    queues.add(5000, session_id="one")
    assert queues.serve(20) == {"many": 1000, "one": 1000}


def test_one_id_under_two_salts_is_two_sessions():
    queues = Queues()
    for session, salt in ("twin", "a"), ("twin", "b"), ("single", "a"):
        queues.add(5000, session_id=session, cache_salt=salt)
    assert queues.serve(30) == {"twin": 2000, "single": 1000}


def test_generated_tokens_are_charged_at_their_weight():
    queues = Queues("streaming", "streaming", fair_decode_weight=25)
    for session in "streaming", "other":
        queues.add(10_000, session_id=session)
    assert queues.serve(40) == {"streaming": 1000, "other": 3000}


def test_a_quiet_session_saves_up_for_no_monopoly():
    queues = Queues("quiet", fair_decode_weight=0)
    queues.add(100_000, session_id="busy")
    queues.serve(200)
    queues.add(100_000, session_id="quiet")
    assert queues.serve(10)["busy"] >= 3 * CHUNK


def test_a_stream_of_new_sessions_starves_no_old_one_and_leaves_nothing_behind():
    queues = Queues()
    old = queues.add(500, session_id="old")
    for number in range(200):
        queues.add(CHUNK, session_id=f"new {number}")
        queues.step()
        assert queues.accounts() <= 7
    assert old.finished
    while queues.prefills:
        queues.step()
    queues.policy.plan(queues)
    assert queues.accounts() == 0


def test_a_parked_stream_has_no_account_until_it_returns():
    queues = Queues("slow", "other")
    queues.remove(slow := queues.decoding[0])
    queues.step()
    assert queues.accounts() == 1
    queues.put_back(slow)
    assert queues.serve(1) == {"slow": 2}
    assert queues.accounts() == 2
