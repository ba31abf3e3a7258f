from collections.abc import Mapping

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from hookspecs.testing import FakeApi, call_hook, load_plugin
from hookspecs.testing.suites import RouteSuite


class TestConformance(RouteSuite):
    plugin = "my_plugin"
    path = "/my_plugin/summarize"

    @pytest.fixture
    def body(self) -> Mapping[str, object]:
        return {"text": "A long story.", "max_tokens": 4}


def test_the_summary_is_what_the_model_says() -> None:
    app, api = FastAPI(), FakeApi()
    api.answer = "In short."
    app.include_router(call_hook(load_plugin("my_plugin"), "host_routes", api=api))
    reply = TestClient(app).post("/my_plugin/summarize", json={"text": "A long story."}).json()
    assert reply["summary"] == "In short."
    assert "A long story." in api.tokenizer.decode(api.requests[0].prompt_token_ids)
