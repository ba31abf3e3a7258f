"""Through real servers. The host's tests of all families cover the rest."""

import pytest

from hookspecs.testing.suites import ModelSuite

pytestmark = pytest.mark.slow


class TestLlamaVariants(ModelSuite):
    plugin = "llama_variants"

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, tiny_checkpoint):
        return tiny_checkpoint("gpt_oss")
