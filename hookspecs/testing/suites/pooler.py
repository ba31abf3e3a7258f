"""What every pooler must do."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

import pytest

from hookspecs.testing import Server, plugin_flags, random_prompt, wait_until
from hookspecs.testing.suites.base import ASKED, PROMPTS, ServerSuite, answers, require_no_error

_PROMPTS = [random_prompt(length, "pooler") for length in (70, 1, 33, 64, 100)]


class PoolerSuite(ServerSuite):
    """A prompt's vector has the same bits however it is computed, and generation is unchanged.

    Override `pool` to call the plugin's route. For an encoder, set `causal` to False.
    """

    causal: ClassVar[bool] = True

    def pool(self, server: Server, prompt: list[int]) -> object:
        """The result for these token ids."""
        raise NotImplementedError("override `pool`")

    @pytest.fixture(scope="class")
    @classmethod
    def tight(cls, model: Path, options: Mapping[str, object]) -> Iterator[Server]:
        """A second server, with two threads, and for a decoder, a small token budget."""
        flags = ["--threads=2", *["--max-num-batched-tokens=24"] * cls.causal]
        with Server(model, *flags, *plugin_flags(cls.plugin, **options)) as server:
            yield server

    @pytest.fixture
    def alone(self, server: Server) -> list[object]:
        """Each prompt's result when it is computed alone, whole, and from no cache."""
        server.http.post("/reset_prefix_cache").raise_for_status()
        return [self.pool(server, prompt) for prompt in _PROMPTS]

    def test_the_result_depends_on_the_prompt(self, alone: list[object]) -> None:
        assert all(alone.count(one) == 1 for one in alone), "two prompts have the same result"

    def test_a_batch_changes_no_bit(self, server: Server, alone: list[object]) -> None:
        server.http.post("/reset_prefix_cache").raise_for_status()
        with ThreadPoolExecutor(len(_PROMPTS)) as threads:
            server.http.post("/pause?mode=wait").raise_for_status()
            try:
                calls = [threads.submit(self.pool, server, prompt) for prompt in _PROMPTS]
                wait_until(
                    lambda: (
                        server.metric("num_requests_waiting") == len(calls)
                        or any(call.done() for call in calls)
                    )
                )
            finally:
                server.http.post("/resume")
        assert [call.result() for call in calls] == alone, "a result depends on the batch"
        require_no_error(server.log)

    def test_a_repeat_changes_no_bit(self, server: Server, alone: list[object]) -> None:
        again = [self.pool(server, prompt) for prompt in _PROMPTS]
        assert again == alone, "a result depends on earlier requests, or on the prefix cache"

    def test_chunks_and_threads_change_no_bit(self, tight: Server, alone: list[object]) -> None:
        theirs = [self.pool(tight, prompt) for prompt in _PROMPTS]
        assert theirs == alone, "a result depends on the prefill's chunks, or on the threads"

    def test_generation_keeps_its_bits(self, server: Server, request: Any) -> None:
        if not self.causal:
            pytest.skip("an encoder does not generate")
        replies = answers(server.complete(PROMPTS, **ASKED))
        assert replies == request.getfixturevalue("expected"), "it changed a generated reply"
