"""The plugin in a real server."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from hookspecs import ConfigError
from hookspecs.testing import only_error, plugin_flags, run_host, wait_until
from hookspecs.testing.suites import PolicySuite
from host import LLM

PLUGIN = ("--plugins", "scheduler_compute_share")
DEFAULTS = (*PLUGIN, "--max-num-seqs=4")
ROUTE = "/prefill_fairness"
SHARE, HALF_LIFE = "prefill_compute_share", "prefill_compute_half_life"
LANES, AWARE = "max_parallel_prefills", {"prefill_policy": "decode-aware"}
EVERYTHING = {
    SHARE: "auto",
    HALF_LIFE: "responsive",
    "max_parallel_prefills": "auto",
    "prefill_policy": "decode-aware",
    "decode_refill_target": 3,
    "max_decode_gap_ms": 20,
}
FLAGS = plugin_flags("scheduler_compute_share", **EVERYTHING, admin=True, kv_cache_tokens=3000)


@pytest.fixture(scope="module")
def server(serve):
    return serve(*FLAGS)


class TestDefaults(PolicySuite):
    plugin = "scheduler_compute_share"

    @pytest.fixture
    def server(self, serve):
        return serve(*DEFAULTS)


class TestEverything(TestDefaults):
    @pytest.fixture
    def options(self):
        return EVERYTHING

    @pytest.fixture
    def server(self, serve):
        return serve(*FLAGS)


def mixed_load(server, meanwhile=lambda: None):
    """Streams, then long prompts that do not all fit the smaller cache."""
    settings = {"seed": 1, "logprobs": 2, "ignore_eos": True}
    with ThreadPoolExecutor() as pool:
        streams = pool.submit(server.complete, ["a", "b"], max_tokens=1000, **settings)
        wait_until(lambda: server.metric("num_requests_running") or streams.done())
        prompts = [[token] * length for token, length in enumerate([1500, 900, 40, 1200], start=3)]
        long = pool.submit(server.complete, prompts, **settings)
        meanwhile()
        return streams.result()["choices"], long.result()["choices"]


def test_naming_the_plugin_turns_it_on(serve):
    server = serve(*DEFAULTS)
    assert server.http.get(ROUTE).json() == {
        "prefill_compute_share": 0.4,
        "prefill_compute_half_life": None,
        "max_parallel_prefills": 1,
        "prefill_policy": "round-robin",
        "decode_refill_target": "auto",
        "max_decode_gap_ms": None,
        "effective_prefill_compute_share": 0.4,
        "effective_prefill_compute_half_life": None,
        "effective_max_parallel_prefills": 1,
        "effective_prefill_policy": "round-robin",
        "effective_decode_refill_target": 1,
        "decode_pressure": 1,
        "prefill_pressure": 1,
        "runnable_decodes": 0,
        "reachable_prefill_compute_share": None,
        "prefill_compute_share_overridden": False,
    }
    assert server.http.post(ROUTE, json={SHARE: 0.5}).status_code == 405  # It needs --admin.


def test_outputs_are_those_of_a_plain_server_even_across_live_updates(serve, server):
    def update():
        for share in 0.9, None, 0.3, "auto":
            assert server.http.post(ROUTE, json={SHARE: share}).json()["applied"]

    assert mixed_load(server, update) == mixed_load(serve())
    for kind in "prefill", "decode":
        assert server.metric("scheduler_compute_seconds_total", **{"class": kind}) > 0
        assert server.metric("scheduler_compute_pressure", **{"class": kind}) == 1
    assert server.metric("scheduler_local_prefill_backlog_tokens") == 0
    assert server.metric("kv_cache_usage_perc") == 0
    assert server.complaints == []


def test_an_urgent_prompt_preempts_whoever_s_turn_it_is(serve):
    server = serve(*DEFAULTS)
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(server.complete, "a", n=4, max_tokens=2000, ignore_eos=True)
        wait_until(lambda: server.metric("num_requests_running") == 4)
        pool.submit(server.complete, "one that waits for a slot")
        wait_until(lambda: server.metric("num_requests_waiting"))
        server.complete("b", priority=-1)
        assert server.metric("num_preemptions_total") == 1
        assert stream.result()["usage"]["completion_tokens"] == 8000


def test_an_update_replaces_both_values(server):
    config = server.http.post(ROUTE, json={SHARE: "auto", HALF_LIFE: 3}).json()["config"]
    assert (config[f"effective_{SHARE}"], config[f"effective_{HALF_LIFE}"]) == (0.4, 3)
    assert config["effective_max_parallel_prefills"] == 4
    config = server.http.post(ROUTE, json={SHARE: 0.25}).json()["config"]
    assert (config[SHARE], config[HALF_LIFE]) == (0.25, None)
    assert server.http.get(ROUTE).json() == config
    assert server.metric("scheduler_prefill_compute_share") == 0.25


@pytest.mark.parametrize(
    ("body", "field"),
    [
        *(
            (f'{{"{SHARE}": {v}}}', SHARE)
            for v in ("0", "1", "NaN", "1e999", "true", '"0.5"', "[]", "9" * 400)
        ),
        *(
            (f'{{"{SHARE}": "auto", "{HALF_LIFE}": {v}}}', HALF_LIFE)
            for v in ("0", "-1", "NaN", "Infinity", '"fast"', '"\\ud800"')
        ),
        (f'{{"{SHARE}": 0.5, "{HALF_LIFE}": 1}}', HALF_LIFE),
        (f'{{"{SHARE}": 0.5, "max_parallel_prefills": 2}}', "max_parallel_prefills"),
        ('{"\\ud800": 1}', "?"),
        ("[]", None),
        ("", None),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_refused_update_changes_nothing(server, body, field):
    before = server.http.get(ROUTE).json()
    response = server.http.post(ROUTE, content=body)
    assert (response.status_code, response.json()["error"]["param"]) == (422, field)
    assert server.http.get(ROUTE).json() == before


@pytest.mark.parametrize(
    "options",
    [
        *({SHARE: value} for value in (0, 1, math.nan, "half")),
        *({HALF_LIFE: value, SHARE: "auto"} for value in (0, math.inf)),
        {HALF_LIFE: "smooth"},
        {LANES: 0},
        {LANES: 8, "max_num_seqs": 4},
        AWARE,
        AWARE | {LANES: "auto", "max_num_seqs": 1},
        {"decode_refill_target": 2, LANES: 2},
        {"decode_refill_target": 200, LANES: 2} | AWARE,
        *({"max_decode_gap_ms": value} for value in (0, -5, math.nan, math.inf)),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(options):
    flag = "--" + next(iter(options)).replace("_", "-")
    with pytest.raises(ConfigError, match=f"^plugin scheduler_compute_share: {flag}"):
        LLM("/no/model", plugins=["scheduler_compute_share"], **options)


@pytest.mark.parametrize("flag", ["--max-decode-gap-ms nan", "--prefill-policy decode-aware"])
def test_a_bad_flag_gives_one_line(flag):
    result = run_host("serve", "/no/model", "--port", "0", *PLUGIN, *flag.split())
    line = only_error(result)
    assert result.returncode == 1, result.stderr
    assert line.startswith(f"error: plugin scheduler_compute_share: {flag.split()[0]}")
