"""Send 100,000 requests with distinct session ids to a tiny model, and read the server's memory.

python benchmarks/session_memory.py
"""

import http.client
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

from hookspecs.testing import Server
from hookspecs.testing.tiny import build_tiny

CLIENTS, ROUNDS, EACH = 20, 5, 1000


def send(port: int, first: int) -> None:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    for number in range(first, first + EACH):
        body = {"prompt": f"{number:<33}", "max_tokens": 1, "session_id": f"{number:<200}"}
        connection.request("POST", "/v1/completions", json.dumps(body))
        with connection.getresponse() as response:
            assert response.status == 200, response.read()
            response.read()


def main() -> None:
    with tempfile.TemporaryDirectory() as temp, ThreadPoolExecutor(CLIENTS) as pool:
        folder = build_tiny("llama", Path(temp), num_hidden_layers=1)
        with Server(folder, "--threads=1", "--kv-cache-tokens=65536") as server:
            parent, sent = psutil.Process(server.process.pid), 0
            for _ in range(ROUNDS):
                firsts = range(sent, sent := sent + CLIENTS * EACH, EACH)
                list(pool.map(partial(send, server.http.base_url.port or 0), firsts))
                held = sum(one.memory_info().rss for one in [parent, *parent.children()])
                sessions = server.metric("num_sessions")
                print(f"{sent:,} ids: {held / 2**20:.1f} MiB, {sessions:.0f} sessions", flush=True)


if __name__ == "__main__":
    main()
