"""Learns how long a step takes, from the steps that the engine runs.

    seconds = fixed + a * streams + b * their context + c * prompt tokens + d * their context
            + e, if there are prompt tokens

`d` makes a chunk dearer deep in a long prompt, and `e` is the price of leaving a CUDA graph. The
weights are a least-squares fit of the relative error, kept at zero or above. They change slowly, so
a `pace` beside them follows the machine's speed from step to step. A drafted token counts as a
prompt token.
"""

import math
from operator import mul

import numpy as np

from hookspecs import StepReport

TERMS = 6
MEMORY = 0.99
"""The decay of past observations, at each step of the same kind."""
SWEEPS = 3
SLOWER_WEIGHT, FASTER_WEIGHT = 0.3, 0.1
"""The pace follows a slowdown faster than a recovery, since only a slow step misses the target."""
FIRST_CHUNK = 4
TRUST_DECAY = 0.98


def _terms(report: StepReport) -> list[float]:
    chunks = report.prefill_tokens
    context = sum(n * (report.prefill_starts.get(name, 0) + n / 2) for name, n in chunks.items())
    tokens = sum(chunks.values()) + report.draft_tokens
    context += report.draft_tokens * report.decode_context / (report.decode_tokens or 1)
    return [1, report.decode_tokens, report.decode_context, tokens, context, tokens > 0]


class Evidence:
    """The normal equations of recent steps: a row for each term, with its target at the end."""

    def __init__(self) -> None:
        self.rows = np.zeros((TERMS, TERMS + 1))

    def add(self, terms: list[float], seconds: float) -> None:
        scaled = np.array([*terms, seconds], dtype=float) / seconds
        self.rows = MEMORY * self.rows + scaled[:TERMS, None] * scaled


class CostModel:
    def __init__(self) -> None:
        self._weights = [0.0] * TERMS
        self._pace = 1.0
        # Apart, so that hours of decoding do not wash out what is known about prefill.
        self._decodes, self._prefills = Evidence(), Evidence()
        self._largest_tried = FIRST_CHUNK / 2

    def learn(self, report: StepReport) -> None:
        terms = _terms(report)
        tokens = terms[3]
        (self._prefills if tokens else self._decodes).add(terms, report.service_seconds)
        self._fit()

        ratio = report.service_seconds / (self._pace * sum(map(mul, self._weights, terms)))
        self._pace *= min(max(ratio, 0.5), 2) ** (SLOWER_WEIGHT if ratio > 1 else FASTER_WEIGHT)
        if tokens:
            self._largest_tried = max(tokens, self._largest_tried * TRUST_DECAY)

    def decode_seconds(self, streams: int, context: int) -> float:
        """The length of a step with no prefill in it."""
        fixed, a, b, *_ = self._weights
        return self._pace * (fixed + a * streams + b * context)

    def overhead_seconds(self, streams: int, context: int) -> float:
        """The length of a step with prefill in it, less what its prompt tokens add."""
        return self.decode_seconds(streams, context) + self._pace * self._weights[-1]

    def decode_part(self, report: StepReport) -> float:
        """The fraction of a mixed step that its decodes would have taken alone."""
        parts = list(map(mul, self._weights, _terms(report)))
        return sum(parts[:3]) / sum(parts)

    def tokens_within(self, seconds: float, depth: int) -> int:
        """The chunk that adds `seconds` to a step, `depth` tokens into its prompt. At least 1."""
        c, d = self._weights[3:5]
        first, budget = c + d * depth, seconds / self._pace
        # Solves first * n + d * n * n / 2 = budget, in a form that holds for d = 0 too.
        divisor = first + math.sqrt(first * first + 2 * d * budget)
        fitting = 2 * budget / divisor if divisor else math.inf
        # The model is not trusted far beyond what it has seen.
        return max(int(min(fitting, 2 * self._largest_tried)), 1)

    def _fit(self) -> None:
        """Coordinate descent from the last answer, so what the evidence leaves open stays put."""
        weights = self._weights
        rows = (self._decodes.rows + self._prefills.rows).tolist()
        for term, row in SWEEPS * list(enumerate(rows)):
            if row[term] > 1e-12:
                # Written out, because every step pays for it and `sum` takes twice as long.
                fixed, a, b, c, d, e = weights
                u, v, w, x, y, z, target = row
                error = target - (fixed * u + a * v + b * w + c * x + d * y + e * z)
                weight = weights[term] + error / row[term]
                weights[term] = weight if weight > 0 else 0.0
