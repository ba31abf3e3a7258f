"""What every KV connector and its transports must do."""

import uuid
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, ClassVar

import pytest

from hookspecs.testing import Server, wait_until
from hookspecs.testing.suites.base import ASKED, PROMPTS, ServerSuite, answers, require_no_error

MIDDLING = 5
"""One of `PROMPTS` that has several blocks."""


class ConnectorSuite(ServerSuite):
    """It loads the right bits, and survives aborts and failures without holding on to a block.

    A subclass defines `sabotage`, and `prime` unless it is enough to serve a prompt once.
    """

    patience_seconds: ClassVar[float] = 60
    """How long the cache's usage may take to return to 0."""

    def prime(self, server: Server, body: Mapping[str, Any]) -> Mapping[str, Any]:
        """Make this request's KV loadable. Returns the further fields that a load needs."""
        server.complete(**body)
        self.await_rest(server)
        return {}

    def sabotage(self, server: Server, options: Mapping[str, Any]) -> AbstractContextManager[Any]:
        """In this `with` block, what was primed cannot be loaded: spoil its files, or its peer."""
        raise NotImplementedError(f"{type(self).__name__} must define sabotage")

    def await_rest(self, server: Server) -> None:
        with suppress(TimeoutError):
            wait_until(lambda: server.metric("kv_cache_usage_perc") == 0, self.patience_seconds)
        usage = server.metric("kv_cache_usage_perc")
        assert usage == 0, f"blocks have leaked: {usage:.0%} of the cache is still leased"

    def test_loaded_kv_gives_a_plain_server_s_outputs(
        self, server: Server, expected: list[Any]
    ) -> None:
        logged = len(server.log)
        loaded = [self._ask(server, self._primed(server, n), expected[n]) for n in range(6)]
        assert loaded[0] and loaded[MIDDLING], "nothing was loaded"
        require_no_error(server.log[logged:])

    def test_a_load_completes_what_the_prefix_cache_has(
        self, server: Server, expected: list[Any]
    ) -> None:
        body = self._primed(server, 0)
        server.complete(body["prompt"][:100], max_tokens=1, cache_salt=body["cache_salt"])
        assert self._ask(server, body, expected[0]), "nothing was loaded"

    def test_another_tenant_loads_nothing(self, server: Server, expected: list[Any]) -> None:
        body = self._primed(server, MIDDLING)
        other = body | {"cache_salt": uuid.uuid4().hex}
        before = server.metric("kv_loaded_tokens_total")
        assert answers(server.complete(**other)) == [expected[MIDDLING]], "the outputs differ"
        stolen = server.metric("kv_loaded_tokens_total") - before
        self._ask(server, body, expected[MIDDLING])
        assert not stolen, "KV was loaded for a request with another cache_salt"

    def test_a_failed_load_is_recomputed(
        self, server: Server, options: Mapping[str, Any], expected: list[Any]
    ) -> None:
        body = self._primed(server, MIDDLING)
        with self.sabotage(server, options):
            before = server.metric("kv_loaded_tokens_total")
            found = answers(server.complete(**body))
        assert found == [expected[MIDDLING]], "after a failed load, the outputs differ"
        assert server.metric("kv_loaded_tokens_total") == before, "the sabotaged load succeeded"
        self.await_rest(server)
        again = self._primed(server, MIDDLING)
        assert self._ask(server, again, expected[MIDDLING]), "after a failure, nothing loads"

    @pytest.mark.parametrize("moment", ["queued", "loading", "decoding"])
    def test_aborts_leak_nothing(self, server: Server, expected: list[Any], moment: str) -> None:
        """Its client leaves before a load begins, about when it runs, or after it."""
        logged = len(server.log)
        for number in 0, MIDDLING:
            body = self._primed(server, number) | {"stream": True, "max_tokens": 800, "n": 3}
            with ExitStack() as stack:
                if moment == "queued":
                    server.http.post("/pause").raise_for_status()
                    stack.callback(server.http.post, "/resume")
                with server.http.stream("POST", "/v1/completions", json=body) as stream:
                    stream.raise_for_status()
                    if moment == "decoding":
                        next(stream.iter_lines())
                    elif moment == "queued":
                        wait_until(lambda: server.metric("num_requests_waiting") == 3)
                wait_until(lambda: server.metric("num_requests_waiting") == 0)
            self.await_rest(server)
        again = self._primed(server, MIDDLING)
        assert self._ask(server, again, expected[MIDDLING]), "after an abort, nothing loads"
        require_no_error(server.log[logged:])

    def _primed(self, server: Server, number: int) -> dict[str, Any]:
        """A request that the connector can load, and that the prefix cache does not know."""
        body = {"prompt": PROMPTS[number], "cache_salt": uuid.uuid4().hex, **ASKED}
        fields = self.prime(server, body)
        server.http.post("/reset_prefix_cache").raise_for_status()
        return {**body, **fields}

    def _ask(self, server: Server, body: Mapping[str, Any], expected: object) -> float:
        """Returns how many tokens were loaded."""
        before = server.metric("kv_loaded_tokens_total")
        found = answers(server.complete(**body))
        assert found == [expected], "the outputs differ from a plain server's"
        self.await_rest(server)
        return server.metric("kv_loaded_tokens_total") - before
