"""Plugins that pip has installed, through the loader and through real servers."""

import json
import sys

import httpx
import pytest

from hookspecs import ConfigError, EngineError
from host.plugins.discovery import load_plugins
from host.plugins.settings import build_settings
from support import Engine, only_error, random_prompt, request, run_host

pytestmark = pytest.mark.usefixtures("samples")


@pytest.fixture(scope="module")
def server(serve):
    plugins = "shortest_first,outer,inner,all_types"
    return serve(
        "--plugins",
        plugins,
        "--folder",
        "/a",
        "--chunk",
        "50",
        "--api-key",
        "k",
        "--metrics-prefix",
        "mine",
    )


@pytest.fixture(scope="module")
def plain(serve):
    return serve()


def test_only_the_named_plugins_are_imported(monkeypatch):
    monkeypatch.delitem(sys.modules, "broken_samples", raising=False)
    assert [plugin.name for plugin in load_plugins(["all-types", "shortest_first"])] == [
        "all_types",
        "shortest_first",
    ]
    assert "broken_samples" not in sys.modules


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("shortest_frist", r"installed: all_types, .*did you mean shortest_first\?"),
        ("outer,outer", "named twice"),
        ("doubled", "(?=.*hookhost-test-samples 1.0)(?=.*hookhost-test-twin 2.0)"),
        ("unimportable", "unimportable cannot be loaded: ModuleNotFoundError"),
        ("not_a_plugin", "not a subclass"),
        ("no_version", "requires_api"),
        ("from_the_future", r"needs plugin API 1\.99"),
        ("misspelt", r"host_worker_inti is not a hook; did you mean host_worker_init\?"),
        ("unmarked", "lacks the @hookimpl mark"),
        ("asynchronous", "never awaited"),
        ("keyword_only", "takes worker=None"),
        ("with_default", "takes worker=None"),
        ("var_keywords", r"takes \*\*kwargs"),
        ("wrong_argument", "takes engine.* may take worker"),
        ("pushy", "tryfirst"),
        ("takes_port", "--port is taken by the host"),
        ("all_types,same_flags", "same_flags: its flag --share is taken by plugin all_types"),
    ],
)
def test_the_loader_refuses(names, message):
    with pytest.raises(ConfigError, match=message):
        load_plugins(names.split(","))


@pytest.mark.slow
def test_host_plugins_lists_the_working_and_explains_the_broken():
    listed = {entry["name"]: entry for entry in json.loads(run_host("plugins", "--json").stdout)}
    assert "host_scheduling_policy" in listed["shortest_first"]["hooks"]
    assert listed["all_types"]["summary"] == "Has an option of each type."
    assert listed["all_types"]["options"][0]["changes_results"] is True
    assert "no_such_module" in listed["unimportable"]["error"]
    assert listed["scaffold"]["bundled"] and not listed["copycat"]["bundled"]
    assert listed["rival"]["claims"] == ["quant_method.rival"]
    text = run_host("plugins").stdout
    assert "--chunk (default 16): Most tokens of a prompt in a step." in text
    assert "cannot load: plugin misspelt" in text


def test_a_policy_steers_the_steps_and_changes_no_output(server, plain):
    server.http.get("/chunks")
    asked = {"prompt": [random_prompt(3000), random_prompt(60)], "seed": 1, "logprobs": 2}
    assert server.complete(**asked)["choices"] == plain.complete(**asked)["choices"]
    chunks = [(name[-1], count) for name, count in server.http.get("/chunks").json()]
    short = chunks.index(("1", 50))
    assert chunks[short + 1] == ("1", 10)
    assert chunks[short + 2 :] == [("0", 50)] * (60 - short) != []
    assert server.metric("sample_steps_total") >= 62


def test_a_policy_that_raises_is_named_and_replaced(server):
    assert (
        server.complete("abc", max_tokens=1, break_policy=True)["usage"]["completion_tokens"] == 1
    )
    assert server.metric("scheduler_plan_fallbacks_total", reason="error") == 1
    assert "plugin shortest_first failed in plan" in server.log


def test_wrappers_nest_in_the_order_given_and_run_to_their_end(server, plain):
    def first_odds(target, prompt, **fields):
        reply = target.complete(prompt, max_tokens=1, temperature=0, logprobs=0, **fields)
        return reply["choices"][0]["logprobs"]["token_logprobs"]

    before = server.metric("sample_ended_10_total")
    assert first_odds(server, [5], mode="append") == first_odds(plain, [5, 10, 20])
    assert server.metric("sample_ended_10_total") == before + 1


def test_the_reply_follows_the_request_as_wrappers_changed_it(server):
    [stopped] = server.complete("abc", mode="stop", logit_bias={43: 100})["choices"]
    assert (stopped["text"], stopped["stop_reason"]) == ("", "II")
    reply = server.complete("abc", mode="append", echo=True, logprobs=0, max_tokens=0)
    [echoed] = reply["choices"]
    assert echoed["text"] == "".join(echoed["logprobs"]["tokens"]) == "abc(2"
    assert len(echoed["logprobs"]["token_logprobs"]) == reply["usage"]["prompt_tokens"] == 5


def test_a_bug_in_an_exposed_function_harms_only_its_caller(server):
    assert server.http.get("/chunks?least=9").status_code == 500
    assert server.http.get("/chunks").status_code == 200


def test_a_router_that_fails_to_start_stops_the_server(tiny_checkpoint):
    result = run_host("serve", tiny_checkpoint(), "--port=0", "--plugins=doomed", "--doom=lifespan")
    assert (result.returncode, "Serving" in result.stderr) == (1, False)
    assert (
        "plugin doomed failed in its lifespan: ZeroDivisionError" in result.stderr.splitlines()[-1]
    )


def test_a_wrapper_may_answer_by_itself(server):
    assert server.complete("abc", mode="canned")["choices"][0]["text"] == "HI"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("mode", "status"), [("refuse", 429), ("crash", 500), ("poison", 400)])
def test_a_wrapper_s_error_harms_only_its_request(server, mode, status, stream):
    response = server.http.post(
        "/v1/completions", json={"prompt": "a", "mode": mode, "stream": stream}
    )
    assert response.status_code == response.json()["error"]["code"] == status
    assert server.complete("abc", max_tokens=1)["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize(("plugin", "token"), [("outer", 10), ("inner", 20)])
@pytest.mark.parametrize(
    ("mode", "problem"),
    [
        ("exit", "SystemExit: 3"),
        ("stop short", "without a finish_reason"),
        ("yield text", "'text'"),
    ],
)
def test_a_wrapper_s_bug_names_that_wrapper_alone(server, plugin, token, mode, problem):
    response = server.http.post("/v1/completions", json={"prompt": "a", "mode": f"{mode} {token}"})
    message = response.json()["error"]["message"]
    assert message.startswith(f"plugin {plugin} failed in its wrapper: ")
    assert (response.status_code, problem in message, message.count("plugin")) == (500, True, 1)


def test_a_bug_in_a_route_or_a_listener_names_its_plugin(server):
    message = server.http.get("/bug").json()["error"]["message"]
    assert message.startswith("plugin shortest_first failed in its route: ZeroDivisionError")
    body = {"prompt": "a", "temperature": -1, "break_listener": True}
    assert server.http.post("/v1/completions", json=body).status_code == 400
    assert "Plugin shortest_first failed in on_refusal" in server.log


def test_a_bug_in_options_or_a_provider_names_its_plugin(tiny_checkpoint):
    with pytest.raises(ConfigError, match="plugin hollow failed in its options: KeyError"):
        build_settings({"key": "k"}, load_plugins(["hollow"]))
    with (
        Engine(tiny_checkpoint("gemma4"), plugins=["hollow"]) as engine,
        pytest.raises(EngineError, match="plugin hollow failed in gather_into: AttributeError"),
    ):
        engine.run(request([5, 6]))


def test_a_plugin_s_route_is_guarded_and_its_errors_have_openai_s_shape(server):
    assert httpx.get(f"{server.url}/chunks").status_code == 401
    for value, status in ("-1", 400), ("x", 422):
        error = server.http.get("/chunks", params={"least": value}).json()["error"]
        assert (error["code"], error["param"]) == (status, "least")


def test_admin_routes_need_the_flag(plain):
    assert plain.http.post("/reset_prefix_cache").status_code == 404
    assert plain.http.get("/server_info").status_code == 404


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("shortest_first,longest_first", "shortest_first and longest_first each give a scheduling"),
        ("doomed", "host:num_preemptions_total exists in both"),
        ("route_thief", "the host and plugin route_thief both claim GET /version"),
        ("shortest_first --chunk 9999", "plugin shortest_first: --chunk exceeds the token budget"),
    ],
)
@pytest.mark.slow_after(1)
def test_a_clash_stops_the_start(tiny_checkpoint, flags, message):
    result = run_host("serve", tiny_checkpoint(), "--port", "0", "--plugins", *flags.split())
    assert message in only_error(result)
