"""A plugin's author is told what went wrong, and in which plugin."""

import shutil

import pytest

from hookspecs.testing import wait_until
from nuisances import COMPLETIONS
from support.oracle import edit_config


@pytest.fixture(scope="module")
def server(samples, serve, tiny_checkpoint, tmp_path_factory):
    """Its model is of a type that only the plugin has registered with transformers."""
    folder = shutil.copytree(tiny_checkpoint(), tmp_path_factory.mktemp("novice") / "model")
    edit_config(folder, model_type="novice", architectures=["NoviceForCausalLM"])
    limits = "--max-num-seqs=2", "--max-queued-requests=1", "--threads=1"
    return serve("--plugins=novice", *limits, model=folder)


@pytest.mark.slow
def test_a_model_that_a_plugin_registers_with_transformers_is_served(server):
    assert server.complete("a", max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2


@pytest.mark.slow
def test_its_info_lines_are_logged_from_every_process(server):
    assert "INFO Novice's engine" in server.log and "INFO Novice's routes" in server.log


@pytest.mark.slow
def test_a_connector_without_a_transport_is_told_so(server):
    server.complete("a long enough prompt", export=True)
    wait_until(lambda: "Plugin novice could not export" in server.log, 60)
    assert "but it has no host_kv_transport" in server.log


@pytest.mark.parametrize("where", ["engine", "workers"])
def test_a_call_to_a_name_that_was_not_exposed_lists_those_that_were(server, where):
    message = server.http.get(f"/call/{where}/dubble").json()["error"]["message"]
    assert f"has not exposed 'dubble' in the {where}; it has exposed double" in message


@pytest.mark.parametrize(("where", "result"), [("engine", 4), ("workers", [4])])
def test_both_calls_take_a_mapping_or_keywords(server, where, result):
    assert server.http.get(f"/call/{where}/double").json() == [result, result]


def test_on_refusal_gives_the_reason(server):
    server.http.post(COMPLETIONS, json={"prompt": "a", "top_p": 7})
    assert "Refused with 400 for top_p: top_p: Expected" in server.log


@pytest.mark.parametrize("place", ["its thread", "a task"])
def test_an_error_in_its_own_thread_or_task_names_it(server, place):
    server.http.get("/stray")
    wait_until(lambda: f"Plugin novice failed in {place}" in server.log, 60)


def test_a_wrapper_whose_clean_up_raises_leaks_no_place_in_the_queue(server):
    with server.http.stream("GET", "/dawdle"):
        wait_until(lambda: server.metric("num_requests_waiting"))
    wait_until(lambda: server.http.post(COMPLETIONS, json={"prompt": "a", "n": 3}).is_success, 60)
