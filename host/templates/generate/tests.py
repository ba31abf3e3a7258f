from collections.abc import Callable

from hookspecs.testing import Server, plugin_flags
from hookspecs.testing.suites import GenerateSuite


class TestConformance(GenerateSuite):
    plugin = "my_plugin"


def test_only_a_long_reply_is_cut(serve: Callable[..., Server]) -> None:
    server = serve(*plugin_flags("my_plugin", my_plugin_cap=5))
    for asked, given in (3, 3), (50, 5):
        reply = server.complete("Hello", max_tokens=asked, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == given
    assert server.metric("my_plugin_cut_replies_total") == 1
