from collections.abc import Callable

from hookspecs.testing import Server, run_host
from hookspecs.testing.suites import CommandSuite


class TestConformance(CommandSuite):
    plugin = "my_plugin"
    command = "my_plugin"


def test_it_prints_the_served_model(serve: Callable[..., Server]) -> None:
    server = serve("--served-model-name", "tiny")
    assert run_host("my_plugin", "--url", server.url).stdout == "tiny\n"
