"""A benchmark's results, for JSON and as a table."""

import math
import statistics
from collections.abc import Sequence

from msgspec import Struct
from rich.table import Table
from rich.text import Text

from host.bench.workloads import Figure


class Spread(Struct):
    median: float
    low: float
    high: float
    rounds: Sequence[float]

    @classmethod
    def of(cls, rounds: Sequence[float]) -> "Spread":
        return cls(statistics.median(rounds), min(rounds), max(rounds), rounds)

    def text(self, unit: str) -> str:
        return f"{_number(self.median)}{unit} ({_number(self.low)} to {_number(self.high)})"


class Result(Struct):
    workload: str
    figure: str
    unit: str
    values: Sequence[Spread]
    """One for each server."""
    speedups: Sequence[Spread]
    """The first server against each other one, round by round. Above 1, the first is better."""


class Server(Struct):
    name: str
    url: str
    model: str


class Report(Struct):
    seed: int
    rounds: int
    servers: Sequence[Server]
    results: Sequence[Result]


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def _ratio(above: float, below: float) -> float:
    return above / below if below else math.inf


def summarize(workload: str, figure: Figure, values: Sequence[Sequence[float]]) -> Result:
    order = 1 if figure.higher_is_better else -1
    speedups = [
        Spread.of([_ratio(*pair[::order]) for pair in zip(values[0], other, strict=True)])
        for other in values[1:]
    ]
    return Result(workload, figure.name, figure.unit, [Spread.of(v) for v in values], speedups)


def table(report: Report) -> Table:
    others = report.servers[1:]
    caption = f"Medians of {report.rounds} rounds, with the lowest and highest. Seed {report.seed}."
    result = Table("", "Figure", caption=caption)
    for server in report.servers:
        result.add_column(Text(server.name))
    for server in others:
        result.add_column(Text("First's speed-up" + (f" on {server.name}" if others[1:] else "")))
    for row in report.results:
        values = [value.text(f" {row.unit}") for value in row.values]
        result.add_row(row.workload, row.figure, *values, *(s.text("x") for s in row.speedups))
    return result
