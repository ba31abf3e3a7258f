from hookspecs.testing import FakeEngine, FakeScheduler, call_hook, load_plugin
from hookspecs.testing.suites import PolicySuite


class TestConformance(PolicySuite):
    plugin = "my_plugin"


def test_a_short_prompt_overtakes_a_long_one() -> None:
    engine = FakeEngine()
    policy = call_hook(load_plugin("my_plugin"), "host_scheduling_policy", engine=engine)
    scheduler = FakeScheduler(policy, engine)
    long, short = scheduler.add(2000), scheduler.add(20)
    scheduler.step()
    assert short.finished
    assert not long.finished
