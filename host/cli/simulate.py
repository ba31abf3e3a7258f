"""`host simulate`."""

import argparse
import asyncio
import math
import shlex
from functools import partial
from pathlib import Path

from hookspecs import Config, ConfigError
from hookspecs.command import Parser
from host.cli.outputs import check_outputs, check_writable, show, to_json, write
from host.cli.serve import parse_settings
from host.cli.values import choose_workloads, positive_int
from host.common.keys import normalize
from host.common.options import flag, options_of, split_list
from host.perf.bench.workloads import WORKLOADS
from host.perf.simulate.compare import compare, table
from host.perf.simulate.costs import EXAMPLE, read_costs
from host.perf.simulate.engine import CACHE_TOKENS, cache_tokens
from host.perf.simulate.fit import fit_server
from host.perf.simulate.loads import Driver, run_trace, run_workload
from host.perf.simulate.trace import mixed_trace, read_trace
from host.plugins.discovery import installed_plugins, require_installed
from host.plugins.settings import Settings

REQUESTS, RATE = 1000, 0.5
SIMULATED = (
    "max_num_seqs",
    "max_num_batched_tokens",
    "kv_cache_tokens",
    "enable_prefix_caching",
    "session_ttl",
    "max_sessions",
)


def _parser() -> Parser:
    shared = ", ".join(map(flag, SIMULATED))
    parser = Parser(
        "host simulate",
        "Compare scheduling policies on the real scheduler, with a virtual clock and no model.",
        epilog=f"Of host serve's flags it takes {shared}, --plugins and the plugins' own. "
        f"The cache holds {CACHE_TOKENS} tokens by default.",
    )
    add = parser.add_argument
    add(
        "--policy",
        action="append",
        metavar="'NAME FLAGS'",
        help="A plugin or the word default, with flags of its own. Repeat it to compare.",
    )
    add("--trace", type=Path, metavar="FILE", help="Replay this JSONL file.")
    names = ", ".join(WORKLOADS)
    add("--workloads", metavar="A,B", help=f"mix (the default), or host bench's {names}.")
    add("--requests", type=positive_int, default=REQUESTS, metavar="N", help="In the mix: 1000.")
    add("--rate", type=float, default=RATE, metavar="R", help="The mix's requests a second: 0.5.")
    add("--seed", type=int, default=0, help="Of the mix and of the steps' jitter: 0.")
    add("--costs", type=Path, metavar="FILE", help="Step costs. Default: an example.")
    add("--fit", metavar="URL", help="Only time this idle server, and write --costs.")
    add("--api-key", metavar="KEY", help="For --fit.")
    add("--json", metavar="FILE", help="Write the results as JSON too; - prints only that.")
    add("--plot", type=Path, metavar="FILE", help="Draw the latencies: .png or .svg.")
    return parser


def _settings(argv: list[str]) -> Settings:
    settings = parse_settings(argv, _parser().flags)
    for name, option in options_of(Config).items():
        if name not in SIMULATED and (value := getattr(settings.config, name)) != option.default:
            if name == "model":
                raise ConfigError(f"unexpected argument {value}; a trace follows --trace")
            raise ConfigError(f"{flag(name)} has no effect in a simulation")
    return settings


def _policies(specs: list[str] | None, common: list[str]) -> dict[str, Settings]:
    if not specs:
        settings = _settings(common)
        return {", ".join(settings.plugins) or "default": settings}
    policies = {}
    for spec in specs:
        try:
            name, *flags = shlex.split(spec)
        except ValueError:
            raise ConfigError(f"--policy {spec!r} must be a name, and then its flags") from None
        for one in split_list(name):
            require_installed(normalize(one), ["default", *installed_plugins()])
        plugin = [] if name == "default" else ["--plugins", name]
        policies[spec] = _settings([*common, *plugin, *flags])
        if name == "default" and policies[spec].plugins:
            raise ConfigError("--policy default takes no plugins; give each a --policy of its own")
    return policies


def _loads(args: argparse.Namespace, most_tokens: int) -> dict[str, Driver]:
    loads: dict[str, Driver] = {}
    usual = [] if args.trace else ["mix"]
    for name in choose_workloads(args.workloads, ["mix", *WORKLOADS]) if args.workloads else usual:
        if name == "mix":
            if not 1e-6 <= args.rate < math.inf:
                raise ConfigError(f"--rate {args.rate} must be a number from 0.000001 up")
            loads["mix"] = partial(run_trace, mixed_trace(args.requests, args.rate, args.seed))
        else:
            loads[name] = partial(run_workload, WORKLOADS[name])
    if "mix" not in loads and (args.requests, args.rate) != (REQUESTS, RATE):
        raise ConfigError("--requests and --rate shape only the mix; add mix to --workloads")
    if args.trace:
        loads["trace"] = partial(run_trace, read_trace(args.trace, most_tokens))
    return loads


def _fit(args: argparse.Namespace, config: Config) -> None:
    if not args.costs or args.policy or args.trace or args.workloads or args.json or args.plot:
        raise ConfigError("--fit only writes the file that --costs names; simulate afterwards")
    check_writable(args.costs)
    costs = asyncio.run(fit_server(args.fit, args.api_key, config.max_num_batched_tokens))
    write(args.costs, to_json(costs))
    print(f"Wrote {args.costs}: {costs.source}.")


def run(argv: list[str]) -> None:
    args, common = _parser().parse_known_args(argv)
    if args.fit:
        _fit(args, _settings(common).config)
        return
    if args.api_key:
        raise ConfigError("--api-key is only for --fit")
    policies = _policies(args.policy, common)
    costs = read_costs(args.costs) if args.costs else EXAMPLE
    loads = _loads(args, min(cache_tokens(settings.config) for settings in policies.values()))
    inputs = {path.resolve() for path in (args.trace, args.costs) if path}
    if args.json and Path(args.json).resolve() in inputs:
        raise ConfigError(f"--json {args.json} would overwrite an input; choose another name")
    check_outputs(args)
    comparison, traces = compare(loads, policies, costs, args.seed)
    show(args, comparison, table(comparison))
    if args.plot:
        from host.perf.simulate.plot import draw_comparison

        write(args.plot, draw_comparison(comparison, traces, args.plot.suffix[1:]))
