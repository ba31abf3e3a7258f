"""Draws a benchmark's figures, and when each request's tokens arrived."""

import io
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from host.perf.bench.load import Stream, Traces
from host.perf.bench.report import Report, Server


def draw_results(report: Report) -> bytes:
    """A png with a panel for each figure: bars for the medians, and dots for the rounds."""
    count, places = len(report.results), range(len(report.servers))
    figure = Figure(figsize=(8, count * (0.8 + 0.3 * len(places))), layout="constrained")
    for [panel], result in zip(figure.subplots(count, squeeze=False), report.results, strict=True):
        panel.barh(
            places, [value.median for value in result.values], color=[f"C{n}" for n in places]
        )
        for place, value in enumerate(result.values):
            panel.plot(value.rounds, [place] * len(value.rounds), "k.")
        title = f"{result.workload}: {result.figure}, {result.unit}"
        if result.limit:
            panel.axvline(result.limit, color="black", linestyle="dashed")
            title += " (dashed: the hardware's limit)"
        panel.set_title(title, loc="left")
        panel.set_yticks(places, [server.name for server in report.servers], parse_math=False)
        panel.invert_yaxis()
    return encoded(figure, "png")


def draw_arrivals(servers: Sequence[Server], traces: Traces, kind: str) -> bytes:
    """A panel for each workload and server, as a png or an svg."""
    figure = Figure(figsize=(8 * len(traces), 0.5 + 1.9 * len(servers)), layout="constrained")
    panels = figure.subplots(len(servers), len(traces), sharex="col", sharey="col", squeeze=False)
    for column, (workload, by_server) in enumerate(traces.items()):
        for row, streams in by_server.items():
            panel = panels[row, column]
            panel.set_title(f"{workload}: {servers[row].name}", loc="left", parse_math=False)
            _draw(panel, streams)
        panels[-1, column].set_xlabel("seconds")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    return encoded(figure, kind)


def encoded(figure: Figure, kind: str) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format=kind)
    return image.getvalue()


def _draw(panel: Axes, streams: Sequence[Stream]) -> None:
    began = min(stream.sent for stream in streams)
    seconds = sorted(at - began for stream in streams for at in stream.arrivals)
    panel.step([0, *seconds], range(len(seconds) + 1), where="post", label="tokens of all requests")
    longest = max(stream.prompt_tokens for stream in streams)
    firsts = [s.arrivals[0] - began for s in streams if s.prompt_tokens == longest and s.arrivals]
    label = f"first token of a {longest:,}-token prompt"
    panel.vlines(
        firsts,
        0,
        1,
        colors="tab:orange",
        linestyles="dashed",
        label=label,
        transform=panel.get_xaxis_transform(),
    )
    panel.set_ylabel("tokens")
    panel.grid(alpha=0.3)
