"""A benchmark's results as one HTML file."""

import base64
from html import escape

from host.perf.bench.load import Traces
from host.perf.bench.plot import draw_arrivals, draw_results
from host.perf.bench.report import Report, caption, cells
from host.perf.bench.workloads import WORKLOADS

STYLE = """
body { font-family: sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse }
th, td { border-bottom: 1px solid #ccc; padding: .4em .8em; text-align: left }
img { max-width: 100% }
"""


def _image(png: bytes, description: str) -> str:
    return f'<img alt="{description}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'


def _row(tag: str, texts: list[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"


def render(report: Report, traces: Traces) -> bytes:
    head, *rows = cells(report)
    parts = [
        f'<!doctype html><meta charset="utf-8"><title>host bench</title><style>{STYLE}</style>',
        "<h1>host bench</h1>",
        *(f"<p>{escape(f'{s.name}: {s.model} at {s.url}')}</p>" for s in report.servers),
        "<table>",
        _row("th", head),
        *(_row("td", row) for row in rows),
        f"</table><p>{escape(caption(report))}</p>",
        _image(draw_results(report), "Each figure by server"),
    ]
    for name, streams in traces.items():
        picture = draw_arrivals(report.servers, {name: streams}, "png")
        parts.append(f"<h2>{name}: {escape(WORKLOADS[name].summary)}</h2>")
        parts.append(_image(picture, "When the last round's tokens arrived"))
    return "\n".join(parts).encode()
