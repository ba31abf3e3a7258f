"""What every drafter must do."""

from collections.abc import Mapping
from typing import Any

import pytest

from hookspecs.testing import Server
from hookspecs.testing.suites.base import ASKED, PROMPTS, ServerSuite, answers, require_no_error

_LENGTH = 64


class DrafterSuite(ServerSuite):
    """It guesses some tokens right, never fails, and keeps one tenant's text from another."""

    @pytest.fixture(scope="class")
    @classmethod
    def fields(cls) -> Mapping[str, object]:
        """Those of a request whose reply it can guess. By default, one token over and over."""
        return {"allowed_token_ids": [5]}

    def test_some_of_its_guesses_are_accepted(
        self, server: Server, fields: Mapping[str, object]
    ) -> None:
        assert _accepted(server, **fields), "none of its guesses was accepted"

    def test_it_never_fails_and_changes_no_bit(self, server: Server, expected: list[Any]) -> None:
        before = server.metric("spec_decode_num_failures_total")
        assert answers(server.complete(PROMPTS, **ASKED)) == expected, "it changed a reply"
        for length in 2, 3, 200:  # The last outgrows the cache.
            server.complete(PROMPTS[1:], **{**ASKED, "max_tokens": length})
        failures = server.metric("spec_decode_num_failures_total") - before
        assert not failures, f"it raised or gave malformed drafts:\n{server.log}"
        require_no_error(server.log)

    def test_it_learns_nothing_from_another_cache_salt(self, server: Server) -> None:
        first, second = (_accepted(server, cache_salt=salt, session_id="s") for salt in "ab")
        assert second - first < _LENGTH / 4, "its speed betrays another tenant's text"


def _accepted(server: Server, **fields: object) -> float:
    before = server.metric("spec_decode_num_accepted_tokens_total")
    server.complete(PROMPTS[2], **{**ASKED, "max_tokens": _LENGTH, "seed": 2, **fields})
    return server.metric("spec_decode_num_accepted_tokens_total") - before
