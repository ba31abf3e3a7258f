"""What every route and every middleware must do."""

import json
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from select import select
from typing import Any, ClassVar

import pytest

from hookspecs.testing import Server, wait_until
from hookspecs.testing.suites.base import ASKED, PROMPTS, ServerSuite, answers

_WRONG_VALUES: list[object] = [None, True, -1, 1e300, 2**70, "", "\x00\U0001f600", [], [[]], {}]


class RouteSuite(ServerSuite):
    """It answers, refuses bad bodies with a 4xx, and aborts when its client disconnects."""

    path: ClassVar[str]
    """Of the route to POST to."""
    patience_seconds: ClassVar[float] = 30

    @pytest.fixture
    def body(self) -> Mapping[str, object]:
        """Override this fixture with a valid body that is quick to answer."""
        return {}

    def test_it_answers(self, server: Server, body: Mapping[str, object]) -> None:
        response = server.http.post(self.path, json=body)
        assert response.is_success, f"status {response.status_code}: {response.text}"

    def test_a_bad_body_is_the_client_s_fault(
        self, server: Server, body: Mapping[str, object]
    ) -> None:
        changed = [{**body, name: value} for name in body for value in _WRONG_VALUES]
        sent = [b"", b"{", b"\xff", *(json.dumps(one).encode() for one in [*changed, [], {}, 1])]
        for content in sent:
            headers = {"content-type": "application/json"}
            response = server.http.post(self.path, content=content, headers=headers)
            assert response.status_code < 500, f"the body {content!r} causes {response.text}"

    def test_a_client_that_disconnects_aborts_its_request(
        self, server: Server, body: Mapping[str, object]
    ) -> None:
        with _paused(server):
            with _posting(server, self.path, body) as client:
                wait_until(lambda: _waiting(server) or _has_answer(client, whole=True))
            _require_aborted(server, self.patience_seconds)


class MiddlewareSuite(ServerSuite):
    """Replies and errors pass through it unchanged, streams at once, and disconnects too.

    If it needs headers, override the fixture `server`, and add them to `server.http.headers`.
    """

    patience_seconds: ClassVar[float] = 30

    def test_replies_equal_a_plain_server_s(self, server: Server, expected: list[Any]) -> None:
        assert answers(server.complete(PROMPTS, **ASKED)) == expected, "it changes a reply"

    def test_errors_keep_their_status(self, server: Server) -> None:
        response = server.http.post("/v1/completions", json={"prompt": "a", "temperature": -1})
        assert response.status_code == 400, "it changes an error's status"
        assert server.http.get("/health").is_success, "it breaks /health"

    def test_a_stream_is_not_held_back(self, server: Server) -> None:
        body = {"prompt": "a", "stream": True}
        with _paused(server), _posting(server, "/v1/completions", body) as client:
            assert select([client], [], [], self.patience_seconds)[0], "it buffers streams"

    def test_a_client_that_disconnects_aborts_its_request(self, server: Server) -> None:
        with _paused(server):
            with _posting(server, "/v1/completions", {"prompt": "a"}) as client:
                wait_until(lambda: _waiting(server) or _has_answer(client))
                assert _waiting(server), "the request does not reach the engine"
            _require_aborted(server, self.patience_seconds)


@contextmanager
def _paused(server: Server) -> Iterator[None]:
    server.http.post("/pause").raise_for_status()
    try:
        yield
    finally:
        server.http.post("/resume")


@contextmanager
def _posting(server: Server, path: str, body: object) -> Iterator[socket.socket]:
    """Sends a request without waiting for its reply. The block's end disconnects."""
    request = server.http.build_request("POST", path, json=body, headers={"connection": "close"})
    head = [f"POST {path} HTTP/1.1", *(f"{name}: {text}" for name, text in request.headers.items())]
    with socket.create_connection((request.url.host, request.url.port or 80)) as client:
        client.sendall("\r\n".join([*head, "", ""]).encode() + request.content)
        yield client


def _has_answer(client: socket.socket, whole: bool = False) -> bool:
    return bool(select([client], [], [], 0)[0]) and not (whole and client.recv(2**16))


def _waiting(server: Server) -> float:
    return server.metric("num_requests_waiting")


def _require_aborted(server: Server, seconds: float) -> None:
    with suppress(TimeoutError):
        wait_until(lambda: not _waiting(server), seconds)
    assert not _waiting(server), "the request runs on after its client has disconnected"
