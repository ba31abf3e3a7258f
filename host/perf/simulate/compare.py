"""Runs each load under each policy, and sets the figures side by side."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

from msgspec import Struct
from rich.table import Table
from rich.text import Text

from host.perf.bench.load import Traces
from host.perf.bench.report import rounded
from host.perf.bench.workloads import Figure
from host.perf.simulate.costs import Costs
from host.perf.simulate.engine import simulation
from host.perf.simulate.loads import Driver
from host.plugins.settings import Settings

REPLACED = Figure("plans replaced by the default", "")


class Row(Struct):
    workload: str
    figure: str
    unit: str
    values: list[float]
    """One for each policy."""


class Comparison(Struct):
    seed: int
    costs: Costs
    policies: list[str]
    results: list[Row]


def compare(
    loads: Mapping[str, Driver], policies: Mapping[str, Settings], costs: Costs, seed: int
) -> tuple[Comparison, Traces]:
    for settings in policies.values():
        with simulation(settings, costs, seed):
            pass  # A policy that cannot start says so before the others have run.
    rows: dict[tuple[str, Figure], Row] = {}
    traces: Traces = defaultdict(dict)
    for name, drive in loads.items():
        for index, settings in enumerate(policies.values()):
            with simulation(settings, costs, seed) as engine:
                figures = drive(engine) | {REPLACED: 0}
                with suppress(KeyError):  # The metric has no sample before its first count.
                    figures[REPLACED] = engine.metrics.value("scheduler_plan_fallbacks_total")
            traces[name][index] = engine.streams
            for figure, value in figures.items():
                row = rows.setdefault((name, figure), Row(name, figure.name, figure.unit, []))
                row.values.append(value)
    results = [row for row in rows.values() if row.figure != REPLACED.name or any(row.values)]
    return Comparison(seed, costs, list(policies), results), traces


def table(comparison: Comparison) -> Table:
    caption = Text(f"Simulated, with seed {comparison.seed}. Costs: {comparison.costs.source}.")
    result = Table("", "Figure", caption=caption)
    for policy in comparison.policies:
        result.add_column(Text(policy), max_width=32, overflow="fold")
    for row in comparison.results:
        values = [rounded(v) if row.unit else f"{v:.0f}" for v in row.values]
        result.add_row(Text(row.workload), row.figure, *(f"{v} {row.unit}" for v in values))
    return result
