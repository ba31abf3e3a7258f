import random

import pytest

from hookhost_watermark.green_list import GreenList
from hookspecs.testing import Server, only_error, plugin_flags, run_host
from hookspecs.testing.suites import LogitsSuite, RouteSuite

OPTIONS = {"watermark_key": "a secret"}


class TestConformance(LogitsSuite, RouteSuite):
    plugin = "watermark"
    path = "/watermark/detect"

    @pytest.fixture(scope="class")
    @classmethod
    def options(cls):
        return OPTIONS

    @pytest.fixture(scope="class")
    @classmethod
    def fields(cls):
        return {"watermark": True}

    @pytest.fixture
    def body(self):
        return {"text": "Some words."}

    def test_the_field_must_be_a_bool(self, server):
        body = {"prompt": "a", "watermark": "yes", "stream": True}
        error = server.http.post("/v1/completions", json=body).json()["error"]
        assert (error["code"], error["param"]) == (400, "watermark")


@pytest.mark.exhaustive
def test_a_real_model_s_marked_text_is_detected_and_its_plain_text_is_not():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    asked = {"max_tokens": 120, "min_tokens": 120, "temperature": 0.8, "seed": 1, "n": 3}
    with Server(model, *plugin_flags("watermark", **OPTIONS)) as server:
        for marked in True, False:
            reply = server.complete("Once upon a time,", **asked, watermark=marked)
            for choice in reply["choices"]:
                found = server.http.post("/watermark/detect", json={"text": choice["text"]}).json()
                assert found["watermarked"] == marked, found


def test_only_its_own_key_detects_a_text():
    own, rng, tokens = GreenList("one", 0.25), random.Random(0), [0]
    for _ in range(100):
        tokens.append(rng.choice(own.after(tokens[-1], 1000).nonzero()[0]))
    assert own.detect(tokens)["watermarked"]
    assert not GreenList("another", 0.25).detect(tokens)["watermarked"]


def test_unmarked_texts_score_as_chance_would_have_it():
    green, rng = GreenList("one", 0.25), random.Random(0)
    scores = [green.detect(rng.choices(range(500), k=200))["z_score"] for _ in range(1000)]
    assert abs(sum(scores) / 1000) < 0.15
    assert 0.85 < sum(score**2 for score in scores) / 1000 < 1.15


@pytest.mark.parametrize("repeats", [0, 1, 500])
def test_repeating_a_green_pair_is_no_evidence(repeats):
    green = GreenList("one", 0.25)
    token = next(token for token in range(1000) if green.after(token, 1000)[token])
    assert not green.detect([token] * repeats)["watermarked"]


def test_it_needs_a_key():
    assert "--watermark-key" in only_error(run_host("serve", "--port=0", "--plugins=watermark"))
