"""`host bench`."""

import argparse
import asyncio
import secrets
from pathlib import Path

from hookspecs import ConfigError
from hookspecs.command import Parser
from host.cli.outputs import check_drawing, check_outputs, show, write
from host.cli.values import choose_workloads, positive_int
from host.common.http_client import DEFAULT_URL
from host.common.model_source import find_model
from host.perf.bench.limits import Limits, Machine, Shape
from host.perf.bench.report import table
from host.perf.bench.rounds import measure
from host.perf.bench.workloads import DEFAULT_WORKLOADS, WORKLOADS


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser(
        "host bench",
        "Measure OpenAI-compatible servers in alternating rounds, each against the first.",
        epilog="workloads:\n" + "\n".join(f"  {n:3} {w.summary}" for n, w in WORKLOADS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "urls",
        nargs="*",
        default=[DEFAULT_URL],
        metavar="URL",
        help="Or NAME=URL. Default: port 8000.",
    )
    add("--workloads", default=DEFAULT_WORKLOADS, metavar="A,B", help="Default: %(default)s.")
    add("--rounds", type=positive_int, default=3, metavar="N", help="Default: %(default)s.")
    add("--json", metavar="FILE", help="Write the results as JSON too; - prints only that.")
    add("--plot", type=Path, metavar="FILE", help="Draw the last round's tokens: .png or .svg.")
    add("--report", type=Path, metavar="FILE", help="Write the table and plots as an HTML page.")
    add("--limits", metavar="MODEL", help="Compare with the most that this CPU can do for a model.")
    add("--quantization", choices=["int8"], help="For --limits. Default: weights of 16 bits.")
    add("--model", help="Default: each server's first.")
    add("--api-key", metavar="KEY", help="Sent to every server.")
    add("--seed", type=int, help="Default: a new one, so that no prompt is in a server's cache.")
    args, unknown = parser.parse_known_intermixed_args(argv)
    parser.refuse(unknown)
    args.workloads = choose_workloads(args.workloads, WORKLOADS)
    if args.quantization and not args.limits:
        raise ConfigError("--quantization only tells --limits how the servers were started")
    return args


def run(argv: list[str]) -> None:
    args = _parse(argv)
    check_outputs(args)
    if args.report:
        check_drawing("--report", args.report)
    limits = None
    if args.limits:
        shape = Shape.of(find_model(args.limits, weights=False, tokenizer=False))
        limits = Limits(Machine.measure(), shape, args.quantization)
    seed = secrets.randbits(32) if args.seed is None else args.seed
    report, traces = asyncio.run(
        measure(args.urls, args.workloads, args.rounds, seed, args.model, args.api_key, limits)
    )
    show(args, report, table(report))
    if args.plot:
        from host.perf.bench.plot import draw_arrivals

        write(args.plot, draw_arrivals(report.servers, traces, args.plot.suffix[1:]))
    if args.report:
        from host.perf.bench.page import render

        write(args.report, render(report, traces))
