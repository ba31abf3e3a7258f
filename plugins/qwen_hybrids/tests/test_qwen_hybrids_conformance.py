"""Through real servers. The host's tests of all families cover the rest."""

import pytest

from hookspecs.testing.suites import ModelSuite

pytestmark = pytest.mark.slow


class TestQwen35(ModelSuite):
    plugin = "qwen_hybrids"

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, tiny_checkpoint):
        return tiny_checkpoint("qwen3_5")


class TestQwen4Exp(ModelSuite):
    plugin = "qwen_hybrids"

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, tiny_checkpoint):
        return tiny_checkpoint("qwen4_exp")
