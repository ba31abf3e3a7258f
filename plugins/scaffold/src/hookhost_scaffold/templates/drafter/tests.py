from hookspecs.testing import FakeEngine, FakeRequest, call_hook, load_plugin, make_request
from hookspecs.testing.suites import DrafterSuite


class TestConformance(DrafterSuite):
    plugin = "my_plugin"


def test_it_drafts_what_followed_the_latest_match() -> None:
    drafter = call_hook(load_plugin("my_plugin"), "host_drafter", engine=FakeEngine())
    prompt = [1, 2, 9, 1, 2, 3, 4, 5, 1, 2]
    view = FakeRequest(make_request(prompt), arrival_time=0, remaining_tokens=len(prompt))
    assert drafter.propose([view], [2]) == [[3, 4]]
