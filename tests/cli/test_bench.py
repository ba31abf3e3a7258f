"""`host bench`, and `host simulate --fit`, which measures the same server."""

import asyncio
import html
import json
import os
import re
import socket
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from hookspecs import ConfigError
from host.cli import bench, simulate
from host.common.http_client import RemoteError
from host.perf.bench.limits import Limits, Machine, Shape
from host.perf.bench.load import Stream
from host.perf.bench.report import summarize
from host.perf.bench.texts import PASSAGES
from host.perf.bench.workloads import WORKLOADS, Figure
from host.perf.simulate.costs import read_costs
from support import only_error, run_host


@pytest.fixture
def model(tiny_checkpoint):
    return tiny_checkpoint(vocab_size=20_000, num_hidden_layers=2)


@pytest.fixture
def server(serve, model):
    return serve("--threads=1", model=model)


def test_speedups_are_taken_round_by_round_and_above_one_means_better():
    ours, theirs = [10, 40, 30], [5, 10, 30]
    [rate] = summarize("A", Figure("output", "tokens/s"), [ours, theirs]).speedups
    assert (rate.median, rate.low, rate.high) == (2, 1, 4)
    [wait] = summarize("C", Figure("first token", "s"), [ours, theirs]).speedups
    assert wait.rounds == [0.5, 0.25, 1]


@pytest.mark.exhaustive
def test_two_servers_are_measured_in_alternating_rounds(serve, server, model, tmp_path):
    first, second = server, serve("--threads=1", "--max-num-seqs=8", model=model)
    path = tmp_path / "results.json"
    result = run_host("bench", first.url, f"{second.url}/v1/", "--rounds", 2, "--json", path)
    assert result.returncode == 0, result.stderr

    turns = [line.split(": ")[0] for line in result.stderr.splitlines() if ", A, " in line]
    assert [turn.split()[-1] for turn in turns] == [first.url, second.url, second.url, first.url]
    results = json.loads(path.read_text())["results"]
    assert [row["workload"] for row in results] == list("ABCDDD")
    for row in results:
        assert row["figure"] in result.stdout
        assert [len(spread["rounds"]) for spread in row["values"] + row["speedups"]] == [2, 2, 2]
    prompts = 2 * (4 * 32 + (1 + 16 + 4) * 128 + 3 * 2048)
    assert first.metric("prompt_tokens_total") == second.metric("prompt_tokens_total") == prompts
    assert first.metric("prefix_cache_hits_total") == 0

    again = ["bench", first.url, "--workloads", "c", "--rounds", 1, "--seed", 1, "--json", "-"]
    assert json.loads(run_host(*again).stdout)["results"][0]["speedups"] == []
    assert "had a prompt in its cache" in only_error(run_host(*again))


@pytest.mark.slow
def test_real_text_is_never_answered_from_the_cache(server, capsys):
    names = "prompt_tokens_total", "prefix_cache_hits_total"
    prompts, hits = map(server.metric, names)
    bench.run([server.url, "--workloads=SP", "--rounds=2", "--json=-"])
    whole, decode = json.loads(capsys.readouterr().out)["results"]
    assert (whole["figure"], decode["figure"]) == ("output", "after the first token")
    assert server.metric(names[0]) - prompts > 2 * sum(map(len, PASSAGES))
    assert server.metric(names[1]) == hits


@pytest.mark.slow
def test_named_servers_are_plotted_and_reported(server, model, tmp_path):
    flags = ["--workloads", "D0,E", "--rounds", 1, "--plot", tmp_path / "plot.svg"]
    flags += ["--report", tmp_path / "report.html", "--limits", model]
    result = run_host("bench", f"$[<mine>]$={server.url}", *flags)
    assert "$[<mine>]$" in result.stdout
    assert "short first token" in result.stdout
    assert "E: $[<mine>]$" in html.unescape((tmp_path / "plot.svg").read_text())
    page = (tmp_path / "report.html").read_text()
    assert "<th>$[&lt;mine&gt;]$</th>" in page and "<mine>" not in page
    assert page.count("data:image/png") == 3
    assert len(re.findall(r"<td>\d+%</td>", page)) == 1  # Only D0 has a limit.


def test_a_long_context_times_the_prompt_and_the_decodes_apart():
    stream = Stream(8000, sent=1, arrivals=[11, 13, 19], output_tokens=33)
    load = SimpleNamespace(start=lambda *_: stream, finish=AsyncMock())
    assert list(asyncio.run(WORKLOADS["LH"].run(load)).values()) == [10, 4]
    stream.arrivals = [11]
    with pytest.raises(RemoteError, match="in one piece"):
        asyncio.run(WORKLOADS["LH"].run(load))


def test_a_server_that_is_not_there_gives_one_line():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{unused.getsockname()[1]}"
        assert f"no answer from http://{url}: ConnectError" in only_error(
            run_host("bench", f" {url}\r")
        )


def test_limits_are_the_slower_of_reading_and_arithmetic():
    shape = Shape("llama", 100, 10, 30, 3, num_attention_heads=2, num_key_value_heads=1)
    layer, head = 10 * (10 + 5 + 5 + 10 + 3 * 30), 10 * 100
    slow_memory, slow_cores = Machine(1, 1, 1e9, 1e9), Machine(1, 1e9, 1, 4)
    assert Limits(slow_memory, shape, None).decode(2, 7) == 2 * (3 * layer + head + 14 * 3 * 10)
    attention = 4 * 32 * 2 * 10
    assert Limits(slow_cores, shape, None).prefill(8) == 2 * (16 * layer + head) + attention
    assert Limits(slow_cores, shape, "int8").prefill(8) == (16 * layer + head) / 2 + attention

    assert summarize("A", Figure("output", "tokens/s"), [[10], [5]], 20).shares == [0.5, 0.25]
    assert summarize("C", Figure("first token", "s"), [[10], [5]], 1).shares == [0.1, 0.2]


def test_limits_read_only_the_config_and_refuse_one_that_they_would_get_wrong(tmp_path):
    (tmp_path / "config.json").write_bytes(b'\xef\xbb\xbf{\r\n"model_type": "qwen3_moe"}\r\n')
    with pytest.raises(ConfigError, match=r"needs a dense .*qwen3_moe"):
        bench.run(["--limits", str(tmp_path)])


def test_a_real_server_is_fitted_and_simulated_without_torch(server, model, tmp_path):
    costs, plot, results = (tmp_path / name for name in ("costs.json", "plot.svg", "results.json"))
    simulate.run(["--fit", server.url, "--costs", str(costs)])
    assert f"fitted to {model}" in read_costs(costs).source

    flags = ["--costs", costs, "--plot", plot, "--json", results, "--workloads", "C,mix"]
    flags += ["--requests", 20, "--policy", "default", "--policy", "fair_share"]
    result = run_host("simulate", *flags, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0, result.stderr
    imported = {row.rpartition("|")[2].strip() for row in result.stderr.splitlines()}
    assert "host.engine.core" in imported
    assert "torch" not in imported
    assert json.loads(results.read_text())["policies"] == ["default", "fair_share"]
    assert "first token, median" in result.stdout
    assert "fair_share" in plot.read_text()
