import pytest

from hookspecs.testing.suites import ChatFormatSuite
from support.templates import TEMPLATES, bundled


class TestConformance(ChatFormatSuite):
    plugin = "chat_formats"
    test_a_server_forces_a_valid_call = None  # tests/api/test_agents.py shares a server for it.

    @pytest.fixture(
        scope="class",
        params=[n if n == "hermes" else pytest.param(n, marks=pytest.mark.slow) for n in TEMPLATES],
    )
    @classmethod
    def template(cls, request):
        return bundled(request.param)[0]
