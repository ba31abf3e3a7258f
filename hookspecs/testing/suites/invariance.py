"""Batch invariance, for the plugins that compute a part of the results."""

from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import pytest

from hookspecs.testing import Server, plugin_flags, random_prompt
from hookspecs.testing.suites.base import ServerSuite, answers, require_no_error

_PROMPTS = [random_prompt(length, "invariance") for length in (70, 2, 33, 64, 100)]
_ASKED = {"max_tokens": 48, "seed": 1, "logprobs": 2, "ignore_eos": True}
_TIGHT = "--threads=1", "--kv-cache-tokens=256", "--max-num-batched-tokens=24"
"""Prompts take several steps, and the replies outgrow the cache."""
_salts = map(str, count())


class InvarianceSuite(ServerSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def fields(cls) -> Mapping[str, object]:
        """Further fields of every request. Override this fixture if the plugin needs some."""
        return {}

    @pytest.fixture(scope="class")
    @classmethod
    def tight(cls, model: Path, options: Mapping[str, object]) -> Iterator[Server]:
        """A second server, with a small cache and a small token budget."""
        with Server(model, *_TIGHT, *plugin_flags(cls.plugin, **options)) as server:
            yield server

    @pytest.fixture(scope="class")
    @classmethod
    def alone(cls, server: Server, fields: Mapping[str, object]) -> list[Any]:
        """Each prompt's answer when it is computed alone, whole, and from no cache."""
        return _one_by_one(server, fields)

    def test_a_batch_changes_no_bit(
        self, server: Server, fields: Mapping[str, object], alone: list[Any]
    ) -> None:
        assert _ask(server, _PROMPTS, fields) == alone, "a result depends on the batch"
        require_no_error(server.log)

    def test_chunked_prefill_changes_no_bit(
        self, tight: Server, fields: Mapping[str, object], alone: list[Any]
    ) -> None:
        assert _one_by_one(tight, fields) == alone, "a result depends on the prefill's chunks"

    def test_a_prefix_cache_hit_changes_no_bit(
        self, server: Server, fields: Mapping[str, object], alone: list[Any]
    ) -> None:
        asked = {**_ASKED, **fields, "cache_salt": next(_salts)}
        _, again = (server.complete(_PROMPTS[-1], **asked) for _ in range(2))
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"], "nothing was cached"
        assert answers(again) == alone[-1:], "a result depends on the prefix cache"

    def test_preemption_changes_no_bit(
        self, tight: Server, fields: Mapping[str, object], alone: list[Any]
    ) -> None:
        for _ in range(20):  # The first requests may end before the last arrive.
            assert _ask(tight, _PROMPTS, fields) == alone, "a result depends on preemption"
            if tight.metric("num_preemptions_total"):
                return require_no_error(tight.log)
        raise AssertionError("no request was preempted")


def _ask(server: Server, prompt: object, fields: Mapping[str, object]) -> list[Any]:
    return answers(server.complete(prompt, **{**_ASKED, **fields, "cache_salt": next(_salts)}))


def _one_by_one(server: Server, fields: Mapping[str, object]) -> list[Any]:
    return [answer for prompt in _PROMPTS for answer in _ask(server, prompt, fields)]
