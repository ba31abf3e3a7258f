"""Draws the policies' latencies."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from host.perf.bench.load import Stream, Traces
from host.perf.bench.plot import encoded
from host.perf.simulate.compare import Comparison
from host.perf.simulate.loads import first_tokens, gaps

POINTS = 500


def draw_comparison(comparison: Comparison, traces: Traces, kind: str) -> bytes:
    """A row of panels for each load and a line for each policy, as a png or an svg."""
    height = 3.2 * len(traces) + 0.25 * len(comparison.policies) + 0.5
    figure = Figure(figsize=(13, height), layout="constrained")
    rows = figure.subplots(len(traces), 3, squeeze=False)
    for (name, by_policy), (output, first, gap) in zip(traces.items(), rows, strict=True):
        for index, streams in by_policy.items():
            # Each line is thinner than the last, so that equal ones both show.
            style = {"color": f"C{index}", "linewidth": 4 - 3 * (index + 1) / len(by_policy)}
            _draw_output(output, streams, style)
            _draw_tail(first, first_tokens(streams), style)
            _draw_tail(gap, gaps(streams), style)
        output.set_title(name, loc="left", parse_math=False)
        output.set(xlabel="seconds", ylabel="tokens generated")
        first.set(xlabel="first token, seconds", ylabel="share at least this slow")
        gap.set(xlabel="gap between tokens, seconds", ylabel="share at least this long")
        for panel in output, first, gap:
            panel.grid(alpha=0.3)
            panel.set_visible(bool(panel.lines))
    legend = figure.legend(rows[0, 0].lines, comparison.policies, loc="outside lower center")
    for label in legend.get_texts():
        label.set_parse_math(False)
    figure.suptitle(f"Simulated. Costs: {comparison.costs.source}", parse_math=False)
    return encoded(figure, kind)


def _draw_output(panel: Axes, streams: Sequence[Stream], style: dict[str, Any]) -> None:
    moments = np.sort([at for stream in streams for at in stream.arrivals])
    times = np.linspace(0, moments[-1], POINTS)
    panel.plot(times, np.searchsorted(moments, times, side="right"), **style)


def _draw_tail(panel: Axes, seconds: Sequence[float], style: dict[str, Any]) -> None:
    if seconds:
        ranks = np.unique(np.geomspace(1, len(seconds), POINTS).round().astype(int))
        slowest_first = np.sort(seconds)[::-1]
        shares, marker = ranks / len(seconds), "o" if len(seconds) < 50 else ""
        panel.loglog(slowest_first[ranks - 1], shares, marker=marker, ds="steps-post", **style)
