"""Latency and token metrics as clients see them, measured in the API process."""

import time

from hookspecs import Metrics
from host.common.latency import SECONDS


class RequestMetrics:
    def __init__(self, metrics: Metrics) -> None:
        self.prompt_tokens = metrics.counter("prompt_tokens", "Prompt tokens, cached or not.")
        self.new_tokens = metrics.counter("generation_tokens", "Tokens generated.")
        self.finished = metrics.counter("request_success", "Choices ended.", ["finished_reason"])
        for reason in ("stop", "length", "abort"):
            self.finished.labels(reason)
        self.first_token = metrics.histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", SECONDS
        )
        self.gap = metrics.histogram("inter_token_latency_seconds", "Between tokens.", SECONDS)
        self.latency = metrics.histogram(
            "e2e_request_latency_seconds", "From arrival to the last token.", SECONDS
        )


class Stopwatch:
    """Times one choice."""

    def __init__(self, metrics: RequestMetrics, prompt_length: int) -> None:
        self._metrics = metrics
        self._prompt_length = prompt_length
        self._arrival = time.monotonic()
        self._last: float | None = None

    def output(self, tokens: int, finish_reason: str | None) -> None:
        metrics, now = self._metrics, time.monotonic()
        if self._last is None:
            metrics.first_token.observe(now - self._arrival)
            metrics.prompt_tokens.inc(self._prompt_length)
        else:
            metrics.gap.observe(now - self._last)
        self._last = now
        metrics.new_tokens.inc(tokens)
        if finish_reason:
            metrics.latency.observe(now - self._arrival)
            metrics.finished.labels(finish_reason).inc()

    def aborted(self) -> None:
        self._metrics.finished.labels("abort").inc()
