import pytest

from hookspecs.testing import Server, free_port, wait_until

EXPORT = {"do_remote_decode": True, "do_remote_prefill": False}
EXPORT |= dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"])
ASKED = {"max_tokens": 6, "seed": 1, "logprobs": 2, "ignore_eos": True}


class Node:
    """A server on the transport that hides no fault. It can be stopped, killed and restarted."""

    def __init__(self, model, *flags):
        self.model = model
        self._flags = "--threads=1", f"--port={free_port()}", *flags
        self.start()

    def start(self):
        self.server = Server(self.model, *self._flags, env={"UCX_TLS": "tcp"})
        self.http, self.metric = self.server.http, self.server.metric
        self.stopped = self.server.stalled

    def kill(self):
        for rank in self.server.ranks:
            rank.kill()
        self.server.process.wait(60)

    def prefill(self, prompt, **fields):
        """What a router does first. Returns the parameters for decode."""
        asked = ASKED | fields | {"max_tokens": 1, "kv_transfer_params": EXPORT}
        return self.server.complete(prompt, **asked)["kv_transfer_params"]

    def post(self, prompt, params=None, timeout=120, **fields):
        body = {"prompt": prompt, "kv_transfer_params": params} | ASKED | fields
        return self.http.post("/v1/completions", json=body, timeout=timeout)

    def answer(self, prompt, params=None, **fields):
        """The choices, and the tokens that were not computed here."""
        response = self.post(prompt, params, **fields)
        assert response.is_success, response.text
        reply = response.json()
        return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def await_rest(self):
        wait_until(lambda: self.metric("kv_cache_usage_perc") == 0, 60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.server.stop()


@pytest.fixture(scope="session")
def node():
    return Node
