"""A benchmark's results, for JSON and as a table."""

import math
import statistics
from collections.abc import Sequence

from msgspec import Struct
from rich.table import Column, Table
from rich.text import Text

from host.perf.bench.limits import Machine
from host.perf.bench.workloads import Figure


class Spread(Struct):
    median: float
    low: float
    high: float
    rounds: Sequence[float]

    @classmethod
    def of(cls, rounds: Sequence[float]) -> "Spread":
        return cls(statistics.median(rounds), min(rounds), max(rounds), rounds)

    def text(self, unit: str) -> str:
        return f"{rounded(self.median)}{unit} ({rounded(self.low)} to {rounded(self.high)})"


class Result(Struct):
    workload: str
    figure: str
    unit: str
    values: Sequence[Spread]
    """One for each server."""
    speedups: Sequence[Spread]
    """The first server against each other one, round by round. Above 1, the first is better."""
    limit: float | None = None
    """The best that the hardware allows."""
    shares: Sequence[float] = ()
    """Of that limit, by each server's median."""


class Server(Struct):
    name: str
    url: str
    model: str


class Report(Struct):
    seed: int
    rounds: int
    servers: Sequence[Server]
    results: Sequence[Result]
    machine: Machine | None = None


def rounded(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def _ratio(above: float, below: float) -> float:
    return above / below if below else math.inf


def summarize(
    workload: str, figure: Figure, values: Sequence[Sequence[float]], limit: float | None = None
) -> Result:
    order = 1 if figure.higher_is_better else -1
    speedups = [
        Spread.of([_ratio(*pair[::order]) for pair in zip(values[0], other, strict=True)])
        for other in values[1:]
    ]
    spreads = [Spread.of(rounds) for rounds in values]
    shares = [_ratio(*(spread.median, limit)[::order]) for spread in spreads] if limit else []
    return Result(workload, figure.name, figure.unit, spreads, speedups, limit, shares)


def caption(report: Report) -> str:
    method = f"Medians of {report.rounds} rounds, with the lowest and highest. Seed {report.seed}."
    return f"{method} Here, {report.machine}" if report.machine else method


def cells(report: Report) -> list[list[str]]:
    """The headings, and then a row for each figure."""
    names = [server.name for server in report.servers]
    speedups = ["First's speed-up" + (f" on {name}" if names[2:] else "") for name in names[1:]]
    rows = [["", "Figure", *names, *speedups]]
    for result in report.results:
        values = [value.text(f" {result.unit}") for value in result.values]
        rows.append(
            [result.workload, result.figure, *values, *(s.text("x") for s in result.speedups)]
        )
    if report.machine:
        rows[0] += ["Hardware's limit", "Shares of it"]
        for row, result in zip(rows[1:], report.results, strict=True):
            row.append(f"{rounded(result.limit)} {result.unit}" if result.limit else "")
            row.append(", ".join(f"{share:.0%}" for share in result.shares))
    return rows


def table(report: Report) -> Table:
    head, *rows = cells(report)
    result = Table(*(Column(Text(title)) for title in head), caption=caption(report))
    for row in rows:
        result.add_row(*row)
    return result
