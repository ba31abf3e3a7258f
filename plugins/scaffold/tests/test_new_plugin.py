"""`host new-plugin`. The tutorial's test installs and tests the scheduler."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from hookhost_scaffold import command as new_plugin
from hookspecs import ConfigError


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create(name, kind="generate"):
    new_plugin.run(["--kind", kind, "--", name])


@pytest.mark.parametrize(
    "kinds",
    [
        {"class": "worker", "json": "generate"},
        pytest.param({"My-Store": "kv-connector"}, marks=pytest.mark.slow),
        pytest.param({"a": "model", "b": "logits", "g": "drafter"}, marks=pytest.mark.slow),
        pytest.param({"my-calls": "chat-format"}, marks=pytest.mark.slow),
        pytest.param({"h": "pooler"}, marks=pytest.mark.slow),
        pytest.param({"c": "route", "d": "middleware", "e-f": "command"}, marks=pytest.mark.slow),
    ],
    ids=lambda kinds: "+".join(kinds.values()),
)
@pytest.mark.exhaustive_with("kv-connector", "route")
def test_the_packages_install_and_pass_their_own_tests(kinds):
    for name, kind in kinds.items():
        create(name, kind)
    install = ["pip", "install", "-q", "--no-deps", "--no-index", "--no-build-isolation"]
    folders = [f"./{name}" for name in kinds]
    subprocess.run([sys.executable, "-m", *install, "--target", "site", *folders], check=True)
    environment = os.environ | {"PYTHONPATH": str(Path("site").absolute())}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # Others' plugins take seconds to load.
    command = [sys.executable, "-m", "pytest", "-p", "hookspecs.testing.fixtures", *folders]
    subprocess.run(command, env=environment, check=True)


@pytest.mark.parametrize(
    ("given", "name"),
    [("Fair-Queue2", "fair_queue2"), ("a/b c/deep/", "deep"), ("hookhost-tidy", "tidy")],
)
def test_the_plugin_is_named_after_its_folder(given, name, capsys):
    create(given)
    project = tomllib.loads(Path(given, "pyproject.toml").read_text())["project"]
    assert project["entry-points"]["host.plugins"] == {name: f"hookhost_{name}:ReplyCap"}
    assert f"--plugins {name}\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *((name, "cannot name a plugin") for name in ("2fast", "a b", "a.b", "é", "", ".", "-a")),
        ("kv-nixl", "hookhost-kv-nixl .* already provides a plugin kv_nixl"),
        ("taken", "the module hookhost_taken exists"),
        ("folder", "folder exists already"),
        ("folder/file/below", "cannot create folder/file/below: Not a directory"),
        ("a" * 250, "cannot write .*: File name too long"),
    ],
    ids=lambda value: value[:20],
)
def test_a_name_that_would_not_work_is_refused_and_nothing_is_written(name, message, monkeypatch):
    Path("folder").mkdir()
    Path("folder/file").touch()
    Path("folder/hookhost_taken.py").touch()
    monkeypatch.syspath_prepend("folder")
    before = sorted(Path().rglob("*"))
    with pytest.raises(ConfigError, match=message):
        create(name)
    assert sorted(Path().rglob("*")) == before
