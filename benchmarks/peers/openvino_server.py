"""As much of OpenAI's API as `host bench` uses, on OpenVINO GenAI's continuous batching.

It runs in OpenVINO's environment. It sends an event for each token, and spends no time on text.
"""

import argparse
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from queue import SimpleQueue
from threading import Thread
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

Tokens = SimpleQueue[int | None]
arrivals: SimpleQueue[tuple[dict[str, Any], Tokens]] = SimpleQueue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self._begin("application/json")
        self.wfile.write(b'{"data": [{"id": "openvino"}]}')

    def do_POST(self) -> None:
        body, tokens = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), Tokens()
        arrivals.put((body, tokens))
        self._begin("text/event-stream")
        while (token := tokens.get()) is not None:
            self.wfile.write(b'data: {"choices": [{"text": "%d"}]}\n\n' % token)
        self.wfile.write(b"data: [DONE]\n\n")

    def _begin(self, kind: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.end_headers()


class Server(ThreadingHTTPServer):
    request_queue_size = 128


def generate(pipeline: Any) -> None:
    running: list[tuple[Any, Tokens]] = []
    numbers = count()
    while True:
        while not running or not arrivals.empty():
            body, tokens = arrivals.get()
            how = genai.GenerationConfig(max_new_tokens=body["max_tokens"], ignore_eos=True)
            prompt = openvino.Tensor(np.array([body["prompt"]], np.int64))
            running.append((pipeline.add_request(next(numbers), prompt, how), tokens))
        pipeline.step()
        for handle, tokens in running.copy():
            while handle.can_read():
                for output in handle.read().values():
                    for token in output.generated_ids:
                        tokens.put(token)
            if handle.get_status() != genai.GenerationStatus.RUNNING:
                tokens.put(None)
                running.remove((handle, tokens))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--port", type=int, required=True)
    args = parser.parse_args()
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 1  # In GB.
    pipeline = genai.ContinuousBatchingPipeline(args.model, scheduler, "CPU")
    Thread(target=Server(("127.0.0.1", args.port), Handler).serve_forever, daemon=True).start()
    generate(pipeline)


main()
