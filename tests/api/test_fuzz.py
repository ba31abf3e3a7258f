"""schemathesis, with valid and invalid requests for every route in `/openapi.json`.

For a longer search, set `FUZZ_EXAMPLES` and `FUZZ_SEED`.
"""

import os
import re

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode

from hookspecs.testing import wait_until
from host.frontend.backlog import QUEUED_DELTAS
from support import events

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 20))
SEED = int(os.environ.get("FUZZ_SEED", 0))

PLAIN = {
    "/v1/completions": {"prompt": "a", "max_tokens": 8},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 8},
    "/v1/responses": {"input": "a", "max_tokens": 8},
    "/v1/messages": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 8},
}


@pytest.fixture(scope="module")
def server(serve):
    """The short queue refuses a large `n`, which would only take time."""
    limits = "--kv-cache-tokens", "512", "--max-num-seqs", "2", "--max-queued-requests", "2"
    return serve(*limits, "--plugins", "anthropic_api")


@pytest.fixture(scope="module")
def schema(server):
    return schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())


def cases(operation, mode):
    @seed(SEED)
    @settings(max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=HealthCheck)
    @given(operation.as_strategy(mode))
    def collect(case):
        found.append(case)

    found = []
    collect()
    return found


def send(server, method, url, **parts):
    """The response, which must show no fault of the server's."""
    response = server.http.request(method, url, **parts)
    sent = f"{method} {response.url} {response.request.content}"
    assert response.status_code < 500, f"{sent}\n{response.text}"
    for error in stream_errors(response):
        assert error.get("code", error.get("type")) in (
            400,
            "invalid_prompt",
            "invalid_request_error",
        ), f"{sent}\n{error}"
    return response


def stream_errors(response):
    if not response.headers["content-type"].startswith("text/event-stream"):
        return []
    chunks = (event.get("response", event) for event in events(response.text.split("\n")))
    return [chunk["error"] for chunk in chunks if chunk.get("error")]


def send_case(server, case):
    """schemathesis only writes the request, so that it opens no connection of its own."""
    parts = case.as_transport_kwargs(server.url)
    parts["content"] = parts.pop("data", None)
    del parts["cookies"]
    assert parts["url"].startswith(f"{server.url}/")
    return send(server, **parts)


def is_accepted_once_mended(server, route, body):
    """Nearly every random body fails an early check, so drop each field that is refused."""
    body = dict(body)
    while not (response := send(server, "POST", route, json=PLAIN[route] | body)).is_success:
        error = response.json()["error"]  # In Anthropic's shape, only the message has the field.
        if (field := error.get("param", re.match(r"\w*", error["message"])[0])) not in body:
            return False
        del body[field]
    return True


def require_unharmed(server):
    assert server.complete("a", max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
    wait_until(lambda: server.metric("kv_cache_usage_perc") == 0)
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_valid_requests_cause_no_fault(server, schema):
    accepted = dict.fromkeys(PLAIN, 0)
    for operation in (result.ok() for result in schema.get_all_operations()):
        for number, case in enumerate(cases(operation, GenerationMode.POSITIVE)):
            if operation.path in PLAIN:
                body = {"seed": number, "stream": number % 2 == 1} | case.body
                accepted[operation.path] += is_accepted_once_mended(server, operation.path, body)
            else:
                send_case(server, case)
    assert min(accepted.values()) >= EXAMPLES / 2, accepted
    require_unharmed(server)


@pytest.mark.slow
def test_invalid_requests_cause_no_fault(server, schema):
    for operation in (result.ok() for result in schema.get_all_operations()):
        if operation.body or operation.query:  # Any text is valid in a path.
            invalid = cases(operation, GenerationMode.NEGATIVE)
            responses = [send_case(server, case) for case in invalid]
            assert any(response.is_client_error for response in responses), operation.label
    require_unharmed(server)


def test_a_streamed_response_does_not_call_the_clients_mistake_the_servers(server):
    [letter] = server.http.post("/tokenize", json={"prompt": "b"}).json()["tokens"]
    regex = f"a{{{QUEUED_DELTAS + 9}}}b"  # It cannot reach the b before the stream begins.
    body = {"input": "a", "guided_regex": regex, "stop_token_ids": [letter], "stream": True}
    [error] = stream_errors(server.http.post("/v1/responses", json=body))
    assert error["code"] == "invalid_prompt"


def test_arguments_that_are_nested_almost_too_deep_to_read_cause_no_fault(server):
    for depth in range(950, 1000):  # Python's recursion limit, less the frames in use.
        call = {"function": {"name": "f", "arguments": "[" * depth + "]" * depth}}
        messages = [{"role": "assistant", "tool_calls": [call]}]
        send(server, "POST", "/tokenize", json={"messages": messages})
