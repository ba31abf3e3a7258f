"""Learns how a step's time grows with its rows, from the steps that the engine runs.

It is flat while memory is the limit and then linear, or on a GPU a staircase, so it is a table.
Contexts and the machine's speed change all entries alike, which a common `pace` follows.
"""

from bisect import bisect_left, insort

from hookspecs import StepReport

PACE_WEIGHT, ENTRY_WEIGHT = 0.25, 0.15
HOPE = 0.3
"""What a row beyond those measured is taken to cost, as a share of an average one."""


class Costs:
    def __init__(self) -> None:
        self.of_pass = 0.0
        """Seconds for a forward pass of the draft model."""
        self.drafting_seconds = 0.0
        """What the draft model took of the running step."""
        self._pace = 1.0
        self._table: dict[int, float] = {}
        self._rows: list[int] = []  # Its keys, in order.

    def learn(self, report: StepReport) -> None:
        seconds, self.drafting_seconds = report.service_seconds - self.drafting_seconds, 0
        if report.kind != "decode" or seconds <= 0:
            return
        rows, cost = report.decode_tokens + report.draft_tokens, seconds / self._pace
        if rows not in self._table:
            self._table[rows] = cost
            insort(self._rows, rows)
        error = min(max(cost / self._table[rows], 0.5), 2)
        self._table[rows] *= error**ENTRY_WEIGHT
        self._pace *= error**PACE_WEIGHT

    def learn_pass(self, seconds: float) -> None:
        self.of_pass += ENTRY_WEIGHT * (min(seconds, 3 * self.of_pass or seconds) - self.of_pass)

    def skip_pass(self) -> None:
        """A few slow passes must not rule the draft model out for ever."""
        self.of_pass *= 0.99

    def of_drafts(self, decodes: int, most: int) -> list[float]:
        """The seconds of a step with 0, 1, 2 ... drafted tokens, as far as it can be guessed.

        One slow step must not rule its size out for ever, so other sizes bound each.
        """
        if decodes not in self._table:
            return []
        costs = [self._between(decodes)]
        for rows in range(decodes + 1, min(decodes + most, 2 * self._rows[-1]) + 1):
            costs.append(min(self._between(rows), costs[-1] * rows / (rows - 1)))
        for index in reversed(range(len(costs) - 1)):
            costs[index] = min(costs[index], costs[index + 1])
        return [cost * self._pace for cost in costs]

    def _between(self, rows: int) -> float:
        if rows in self._table:
            return self._table[rows]
        index = bisect_left(self._rows, rows)
        below = self._rows[index - 1]
        if index == len(self._rows):
            return self._table[below] * (1 + HOPE * (rows - below) / below)
        above = self._rows[index]
        slope = (self._table[above] - self._table[below]) / (above - below)
        return self._table[below] + slope * (rows - below)
