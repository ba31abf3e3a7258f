from collections.abc import Mapping

import pytest
import torch

from hookspecs.testing import FakeWorker, call_hook, load_plugin, make_request
from hookspecs.testing.suites import LogitsSuite


class TestConformance(LogitsSuite):
    plugin = "my_plugin"

    @pytest.fixture(scope="class")
    @classmethod
    def fields(cls) -> Mapping[str, object]:
        return {"my_plugin_ngram": 1}


def test_only_what_would_repeat_a_pair_is_banned() -> None:
    processor = call_hook(load_plugin("my_plugin"), "host_logits_processor", worker=FakeWorker())
    request, row = make_request([1, 5], extensions={"my_plugin_ngram": 2}), torch.zeros(6)
    processor.apply(request, [1, 5, 1, 2, 3, 1], row)
    assert row.isinf().nonzero().flatten().tolist() == [2]
