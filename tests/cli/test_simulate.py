import asyncio
import json
import random
import statistics

import msgspec
import pytest

from hookspecs import Config, ConfigError
from host.cli.simulate import run
from host.perf.simulate import engine
from host.perf.simulate.costs import EXAMPLE, Costs
from host.perf.simulate.fit import Sample, fit, take_samples
from host.perf.simulate.loads import VirtualLoad

SHARE = "scheduler_compute_share --prefill-compute-share 0.7 --max-decode-gap-ms 100"
ROUND = {"step": 1, "sequence": 0, "context_token": 0, "prefill_token": 0, "prefill_pair": 0}
LINE = '{"arrival": 0, "prompt_tokens": 8, "output_tokens": 2}'


@pytest.fixture
def simulate(capsys, tmp_path):
    """Runs the command on a trace of dicts, or of bytes. Gives each figure's values."""

    def call(*flags, trace=None, costs=None):
        if isinstance(trace, list):
            trace = "\n".join(map(json.dumps, trace)).encode()
        if isinstance(costs, dict):
            costs = json.dumps(ROUND | costs).encode()
        for name, data in ("trace", trace), ("costs", costs):
            if data is not None:
                (tmp_path / name).write_bytes(data)
                flags += (f"--{name}", tmp_path / name)
        run([*map(str, flags), "--json", "-"])
        rows = json.loads(capsys.readouterr().out)["results"]
        return {row["figure"]: row["values"] for row in rows}

    return call


def line(arrival, prompt_tokens, output_tokens, **more):
    return dict(arrival=arrival, prompt_tokens=prompt_tokens, output_tokens=output_tokens, **more)


def test_a_step_pays_for_each_term():
    costs = Costs(step=1, sequence=10, context_token=100, prefill_token=0, prefill_pair=0)
    assert costs.mean_seconds([(4, 5), (0, 3)]) == 1 + 2 * 10 + (5 + 3) * 100
    costs = Costs(step=1, sequence=0, context_token=0, prefill_token=10, prefill_pair=100)
    assert costs.mean_seconds([(4, 5), (10, 13)]) == 1 + 2 * 10 + (11 + 12) * 100


def test_jitter_keeps_the_mean_and_has_the_stated_variance():
    costs, chance = Costs(**ROUND | {"step": 2, "jitter": 0.1}), random.Random(0)
    steps = [costs.draw_seconds([(0, 1)], chance) for _ in range(5000)]
    assert statistics.fmean(steps) == pytest.approx(2, rel=0.02)
    assert statistics.variance(steps) == pytest.approx(0.2, rel=0.1)


def test_a_trace_is_timed_from_each_arrival_in_any_order_and_from_any_origin(simulate):
    # The second request waits half a step, and then needs three beside the first one's decodes.
    trace = [line(1e9 + 0.5, 20, 1), line(1e9, 4, 5), line(1e9 + 99, 1, 1)]
    figures = simulate("--max-num-batched-tokens", 8, trace=trace, costs={})
    assert figures["first token, worst"] == [3.5]
    assert figures["first token, median"] == figures["gap, worst"] == [1]
    assert figures["output"] == [7 / 100]


def test_only_a_session_shares_its_prompts_and_replies(simulate):
    def cached(first, second):
        trace = [line(0, 40, 30, session_id=first), line(100, 120, 1, session_id=second)]
        return simulate(trace=trace, costs={})["prompt tokens from the cache"]

    assert cached("a", "a") == cached(0, "0") == [100 * 64 / 160]
    assert cached("a", "b") == cached(None, None) == [0]


def test_priorities_and_each_policy_s_own_flags_reach_the_scheduler(simulate):
    trace = [line(0, 8, 50), line(2.5, 8, 1, priority=-1)]
    policies = ["--policy", "default", "--policy", "default --max-num-seqs 1"]
    assert simulate(*policies, trace=trace, costs={})["preemptions"] == [0, 1]


def test_a_plugin_runs_on_the_virtual_clock(simulate):
    figures = simulate("--workloads", "D", "--policy", "default", "--policy", SHARE)
    (stall, gap), (sooner, later) = figures["worst gap"], figures["later first token"]
    assert stall > 1.5
    assert 0.08 < gap < 0.12
    assert later / sooner == pytest.approx(1 / 0.7, rel=0.1)
    assert "plans replaced by the default" not in figures
    same = simulate("--workloads", "d", "--plugins", *SHARE.split())
    assert same["worst gap"] == [gap]


def test_the_other_workloads_of_bench_run_too(simulate):
    assert simulate("--workloads", "A", costs={})["output"] == [1]
    assert simulate("--workloads", "E", costs={})["short first token"] == [17 - 0.25]
    [sooner] = simulate("--workloads", "F", "--kv-cache-tokens", 4096)["sooner with ids"]
    assert sooner > 5


def test_the_mix_follows_its_seed_and_its_rate(simulate):
    def mix(seed, rate):
        return simulate("--requests", 40, "--seed", seed, "--rate", rate)

    assert (first := mix(1, 0.1)) == mix(1, 0.1) != mix(2, 0.1)
    assert first["prompt tokens from the cache"] > [0]
    assert mix(1, 0.01)["output"][0] == pytest.approx(first["output"][0] / 10, rel=0.05)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_files_saved_on_windows_read_like_clean_ones(simulate, encoding):
    lines, costs = [LINE, LINE.replace("8", "80")], json.dumps(ROUND, indent=1)
    clean = simulate(trace="\n".join(lines).encode(), costs=costs.encode())
    trace = "\r\n \r\n".join([*lines, ""]).encode(encoding)
    assert simulate(trace=trace, costs=costs.replace("\n", "\r\n").encode(encoding)) == clean


def test_keys_may_have_hyphens(simulate):
    trace = LINE.replace("_", "-").encode()
    costs = json.dumps(ROUND | {"prefill_token": 10}).replace("_", "-").encode()
    assert simulate(trace=trace, costs=costs)["first token, worst"] == [1 + 7 * 10]


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (LINE[:-1].encode(), "not JSON at column 54"),
        (b"7", "Expected `object`"),
        (b"[", "one whole object on each line"),
        (b" {", "one whole object on each line"),
        (b'{"arrival": 1, "prompt_tokens": 8}', "output_tokens: this field is required"),
        (LINE.replace("8", "0").encode(), "prompt_tokens: Expected `int` >= 1"),
        (LINE.replace("0", "NaN").encode(), "arrival: Expected"),
        (LINE.replace("}", ', "sesion_id": 1}').encode(), "did you mean session_id"),
        (LINE.replace("}", ', "note": 1}').encode(), "'note'; there are arrival, prompt_tokens"),
        (LINE.replace("}", ', "prompt-tokens": 1}').encode(), "prompt-tokens is given twice"),
        (LINE.replace("8", "131071").encode(), "131073 tokens exceeds --kv-cache-tokens"),
        (b"\xe9", "save it as UTF-8"),
    ],
)
def test_a_bad_line_is_reported_with_its_number(simulate, bad, problem):
    with pytest.raises(ConfigError, match=f"trace, line 3: .*{problem}"):
        simulate(trace=f"{LINE}\n\n".encode() + bad + f"\n{LINE}\n".encode())


@pytest.mark.parametrize(
    ("flags", "files", "problem"),
    [
        ([], {"trace": b"\n"}, "holds no requests"),
        ([], {"costs": {"step": -1}}, "costs: step: Expected"),
        ([], {"costs": {"jiter": 0}}, "costs: unknown key 'jiter'; did you mean jitter"),
        ([], {"costs": {"step": 0}}, "step or sequence must be above 0"),
        (["--trace", "missing.jsonl"], {}, "cannot read missing.jsonl"),
        (["trace.jsonl"], {}, "a trace follows --trace"),
        (["--dtype", "float32"], {}, "--dtype has no effect"),
        (["--workloads", "Z"], {}, "unknown workload 'Z'"),
        (["--rate", "0"], {}, "--rate 0.0 must be"),
        (["--workloads", "D", "--rate", "9"], {}, "shape only the mix"),
        (["--api-key", "k"], {}, "only for --fit"),
        (["--plugins", "fair_share", "--policy", "default"], {}, "default takes no plugins"),
        (["--policy", ""], {}, "must be a name"),
        (["--policy", "fair_shar"], {}, "did you mean fair_share"),
        (["--policy", "kv_disk --kv-disk-path x"], {}, "kv_disk gives no scheduling policy"),
        (["--policy", f"{SHARE} --max-parallel-prefills 999"], {}, "exceeds --max-num-seqs"),
        (["--workloads", "C", "--kv-cache-tokens", "64"], {}, "exceeds --kv-cache-tokens 64"),
        (
            ["--workloads", "D", "--policy", f"{SHARE} --prefill-compute-share 0.001"],
            {},
            "ended a stream that was still needed",
        ),
        (["--fit", "nowhere"], {}, "--fit only writes"),
    ],
)
def test_a_mistake_names_its_cause(simulate, flags, files, problem):
    with pytest.raises(ConfigError, match=problem):
        simulate(*flags, **files)


def test_a_policy_that_fails_does_not_pass_for_the_default(simulate, monkeypatch):
    monkeypatch.setattr("hookhost_fair_share.FairPolicy.plan", lambda self, view: 1 / 0)
    policies = ["--policy", "default", "--policy", "fair_share"]
    assert simulate(*policies, trace=LINE.encode())["plans replaced by the default"] == [0, 2]


def fit_to(costs, **options):
    config = Config(**options)
    server = engine.Simulation(config, costs, seed=0)
    probing = take_samples(lambda: VirtualLoad(server), config.max_num_batched_tokens)
    return msgspec.structs.astuple(fit(asyncio.run(probing), "a simulation"))[:-1]


def test_the_results_do_not_overwrite_the_trace(tmp_path):
    (trace := tmp_path / "trace.jsonl").write_text(LINE)
    with pytest.raises(ConfigError, match="would overwrite an input"):
        run(["--trace", str(trace), "--json", str(trace)])
    assert trace.read_text() == LINE


def test_time_passes_under_any_jitter():
    costs = msgspec.structs.replace(EXAMPLE, jitter=3600)
    assert costs.draw_seconds([(0, 1)], random.Random(0)) > 0


@pytest.mark.parametrize("budget", [512, 128])
def test_the_fit_recovers_a_server_s_costs(budget):
    *prices, jitter = fit_to(EXAMPLE, max_num_batched_tokens=budget)
    assert prices == pytest.approx(msgspec.structs.astuple(EXAMPLE)[:5], rel=0.15)
    assert jitter == pytest.approx(EXAMPLE.jitter, rel=0.5)


def test_the_fit_gives_no_negative_price_and_needs_the_prefix_cache():
    falling = [Sample([(depth, depth + 1)], [2 - depth / 100] * 2) for depth in (0, 10, 20)]
    assert fit(falling, "noise").mean_seconds([(999, 1000)]) == pytest.approx(1.9, rel=0.01)
    with pytest.raises(ConfigError, match="prefix cache"):
        fit_to(EXAMPLE, enable_prefix_caching=False)
