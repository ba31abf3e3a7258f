"""What every logits processor must do."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from hookspecs.testing import Server, wait_until
from hookspecs.testing.suites.base import ASKED, PROMPTS, answers
from hookspecs.testing.suites.invariance import InvarianceSuite


class LogitsSuite(InvarianceSuite):
    """It changes the requests that ask for it, no others, and is batch-invariant.

    Override the fixture `fields` with those that turn it on for a request.
    """

    def test_it_changes_a_reply(
        self, server: Server, fields: Mapping[str, object], expected: list[Any]
    ) -> None:
        assert answers(server.complete(PROMPTS, **{**ASKED, **fields})) != expected, (
            "it changed no reply"
        )

    def test_other_requests_in_the_batch_keep_their_bits(
        self, server: Server, fields: Mapping[str, object], expected: list[Any]
    ) -> None:
        if not fields:
            pytest.skip("it applies to every request")
        with ThreadPoolExecutor() as pool:
            server.http.post("/pause?mode=wait").raise_for_status()
            try:
                theirs = pool.submit(server.complete, PROMPTS[1], **{**ASKED, **fields})
                wait_until(lambda: server.metric("num_requests_waiting") or theirs.done())
                plain = pool.submit(server.complete, PROMPTS[1:4], **ASKED)
                wait_until(lambda: server.metric("num_requests_waiting") >= 3 or plain.done())
            finally:
                server.http.post("/resume")
        theirs.result()
        assert answers(plain.result()) == expected[1:4], "it changed a request that did not ask"
