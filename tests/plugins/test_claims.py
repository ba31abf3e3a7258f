"""Plugins that load without being named: model families and commands."""

import shutil
import sys
from contextlib import closing

import pytest

from hookspecs import ConfigError
from hookspecs.testing import Server
from hookspecs.validation import describe
from host.plugins.discovery import load_plugins
from host.plugins.settings import build_settings
from host.runtime.launcher import Launcher
from support import Engine, only_error, request, run_host
from support.oracle import edit_config

pytestmark = pytest.mark.usefixtures("samples")

RIVAL = {"quant_method": "rival"}


@pytest.fixture
def llama_called(tiny_checkpoint, tmp_path):
    def make(model_type, **changes):
        folder = shutil.copytree(tiny_checkpoint(), tmp_path / model_type)
        edit_config(folder, model_type=model_type, **changes)
        return folder

    return make


@pytest.mark.slow
def test_a_claimant_serves_its_model_unnamed_and_on_every_rank(llama_called, serve):
    asked = {"prompt": "Hello", "temperature": 0}
    with Server(llama_called("copycat"), "--tensor-parallel-size=2", "--admin") as server:
        assert "copycat (hookhost-test-samples 1.0), which claims model_type.copycat" in server.log
        assert "the family from plugin copycat, plugins copycat" in server.log
        assert server.http.get("/server_info").json()["plugins"] == ["copycat"]
        assert server.complete(**asked)["choices"] == serve().complete(**asked)["choices"]


def test_claims_are_read_without_importing_anything(tiny_checkpoint, monkeypatch):
    monkeypatch.delitem(sys.modules, "newer_samples", raising=False)
    assert Engine(tiny_checkpoint()).worker.family.plugin is None
    assert "newer_samples" not in sys.modules


@pytest.mark.parametrize(
    ("family", "named", "winner"),
    [
        ("mistral", [], None),
        ("mistral", ["copycat"], "copycat"),
        ("mistral", ["gemma4"], None),
        ("mistral", ["transformers_fallback"], "transformers_fallback"),
        ("qwen3_5", [], "qwen_hybrids"),
    ],
)
def test_a_named_plugin_wins_and_then_the_host_s_own(tiny_checkpoint, family, named, winner):
    with Engine(tiny_checkpoint(family), plugins=named) as engine:
        assert engine.worker.family.plugin == winner


def test_a_claimant_beats_the_fallback_unless_claims_are_off(llama_called, tiny_checkpoint):
    assert Engine(llama_called("granite")).worker.family.plugin == "copycat"
    fallback = Engine(tiny_checkpoint("granite"), auto_plugins=False)
    assert fallback.worker.family.plugin == "transformers_fallback"
    assert Engine(tiny_checkpoint("gemma4"), auto_plugins=False).worker.family.plugin == "gemma4"


def test_a_family_that_declines_is_reported_when_the_fallback_takes_over(tiny_checkpoint, caplog):
    Engine(tiny_checkpoint("gpt2"), plugins=["gemma4"])
    assert "Plugin gemma4 declined gpt2, so transformers_fallback runs it" in caplog.text


def test_two_claimants_that_answer_are_an_error_until_one_is_named(llama_called):
    folder = llama_called("contested", quantization_config=RIVAL)
    with pytest.raises(ConfigError, match=r"copycat and rival each give .* choose one with"):
        Engine(folder)
    with Engine(folder, plugins=["rival"]) as engine:
        assert engine.worker.family.plugin == "rival"


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_a_claimant_of_a_quant_method_beats_a_family_that_lacks_it(llama_called, model_type):
    assert (
        Engine(llama_called(model_type, quantization_config=RIVAL)).worker.family.plugin == "rival"
    )


def test_a_family_s_package_is_part_of_the_fingerprint(llama_called, monkeypatch):
    folder = llama_called("copycat")
    before = Engine(folder).executor.fingerprint
    assert Engine(folder).executor.fingerprint == before
    monkeypatch.setattr("host.plugins.discovery.distribution", lambda _: "hookhost-test-samples 2")
    assert Engine(folder).executor.fingerprint != before


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("copycat", {"fault": "no config"}, "copycat: host_model_family must return a ModelConfig"),
        ("copycat", {"fault": "stateless"}, "copycat: a network needs a state group of attention"),
        ("copycat", {"hidden_size": 0}, "plugin copycat: config.json: hidden_size"),
        ("copycat", {"quantization_config": {"quant_method": "awq"}}, r"quantized \(awq\)"),
        ("unimportable", {}, "unimportable cannot be loaded.* claims model_type.unimportable"),
    ],
)
def test_a_faulty_family_is_named(llama_called, model_type, changes, message):
    with pytest.raises(ConfigError, match=message):
        Engine(llama_called(model_type, **changes))


def test_a_bug_in_a_network_names_its_plugin(llama_called):
    with pytest.raises(KeyError) as raised:
        Engine(llama_called("copycat", fault="raises")).run(request([5]))
    assert describe(raised.value) == "KeyError: 'a bug' (in the model of plugin copycat)"


def test_a_claim_without_a_plugin_is_reported(llama_called, caplog):
    with pytest.raises(ConfigError, match="'unlisted' is not supported"):
        Engine(llama_called("unlisted"))
    assert "lists newer_samples:Unlisted in host.claims, but not in host.plugins" in caplog.text


def test_a_claimant_cannot_replace_the_engine(llama_called):
    with pytest.raises(ConfigError, match="only a named plugin may replace the engine"):
        Launcher(build_settings({"model": str(llama_called("usurped"))}, []))


def test_under_another_engine_the_workers_claimants_are_left_out(llama_called):
    settings = build_settings({"model": str(llama_called("copycat"))}, load_plugins(["usurper"]))
    with closing(Launcher(settings)) as launcher:
        assert launcher.plugins.names == ["usurper", "chat_formats", "openai_responses"]


def test_a_command_gets_its_arguments_and_sets_the_status():
    result = run_host("greet", "you")
    assert (result.stdout, result.returncode) == ("Hello, you\n", 7)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("greet nobody", "error: there is nobody to greet"),
        ("greet silence", "plugin greeter claims greet, but host_command gave no exit status"),
        ("gret", "did you mean greet?"),
        ("unimportable", "plugin unimportable cannot be loaded"),
        ("serve --no-such-flag", "unknown argument --no-such-flag; a plugin flag"),
    ],
)
@pytest.mark.slow_after(1)
def test_a_command_s_error_is_one_line(line, message):
    assert message in only_error(run_host(*line.split()))


def test_a_bug_in_a_command_names_its_plugin():
    last = run_host("greet", "bug").stderr.splitlines()[-1]
    assert last.startswith("error: plugin greeter failed in host_command: ZeroDivisionError")


def test_help_lists_claimed_commands_even_beside_a_broken_one():
    listed = " ".join(run_host("--help").stdout.split())
    assert "greet Greet 100% of people" in listed
    assert "new-plugin Write a new plugin's package" in listed
    assert "unimportable Plugin unimportable cannot be loaded" in listed


def test_only_a_bundled_plugin_may_always_load(tmp_path, monkeypatch, tiny_checkpoint, caplog):
    (info := tmp_path / "eager-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: eager\nVersion: 1\n")
    entries = "[host.plugins]\neager = eager:P\n[host.claims]\nalways = eager:P\n"
    (info / "entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(tmp_path)
    Engine(tiny_checkpoint())
    assert "Ignoring plugin eager's claim always" in caplog.text


OLDER = """
from hookspecs import Options, Plugin, hookimpl

class Older(Plugin):
    requires_api = (1, 0)

    class Options(Options):
        auto_plugins: str = ""

    @hookimpl
    def host_routes(self):
        from fastapi import APIRouter

        router = APIRouter()
        router.post("/v1/{rest:path}")(lambda: self.options.auto_plugins)
        return router
"""


def test_an_older_plugin_keeps_its_name_and_flag_and_hides_no_route(
    tmp_path, monkeypatch, tiny_checkpoint
):
    (info := tmp_path / "older-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: older\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[host.plugins]\nopenai_responses = older:Older\n")
    (tmp_path / "older.py").write_text(OLDER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Server(tiny_checkpoint(), "--plugins=openai_responses", "--auto-plugins=mine") as server:
        assert server.http.post("/v1/anything").json() == "mine"
        reply = server.http.post("/v1/responses", json={"input": "a", "max_output_tokens": 1})
        assert reply.json()["object"] == "response"
