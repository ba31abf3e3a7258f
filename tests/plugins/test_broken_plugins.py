"""Plugins that cannot be imported, or whose metadata is damaged, beside one that works."""

import json

import pytest

from hookspecs.testing import Server, only_error, run_host
from host.cli import plugins

GOOD = "import hookspecs\nclass P(hookspecs.Plugin):\n    requires_api = (1, 0)\n"
BROKEN = {
    "exits": ("import sys; sys.exit(0)", "SystemExit"),
    "syntax": ("def (", "SyntaxError"),
    "crashes": ("import os; os.abort()", "ended the process"),
    "classless": ("", "has no attribute 'P'"),
    "older": (GOOD.replace("(1, 0)", "(0, 9)"), "needs plugin API 0.9"),
}


def install(folder, name, source, entry=None, metadata=None):
    (folder / f"plugin_{name}.py").write_text(source)
    (info := folder / f"{name}-1.0.dist-info").mkdir()
    (info / "METADATA").write_bytes(metadata or f"Name: {name}\nVersion: 1.0\n".encode())
    entry = entry or f"{name} = plugin_{name}:P"
    (info / "entry_points.txt").write_text(f"[host.plugins]\n{entry}\n")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    for name, (source, _) in BROKEN.items():
        install(folder, name, source)
    install(folder, "chatty", GOOD + "print('hello')")
    install(folder, "nameless", GOOD, metadata=b"Summary: none")
    install(folder, "pointless", GOOD, entry="pointless = not a reference")
    install(folder, "garbled", GOOD, entry="a line without its sign")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder))
        yield folder


def test_host_plugins_says_what_is_wrong_with_each(site):
    listing = json.loads(run_host("plugins", "--json", cwd=site).stdout)
    errors = {entry["name"]: entry["error"] for entry in listing}
    for name, (_, problem) in BROKEN.items():
        assert f"plugin {name}" in errors[name]
        assert problem in errors[name]
    assert "not module:Class" in errors["pointless"]
    assert errors["chatty"] is errors["nameless"] is None
    assert listing[-1]["distribution"] == "garbled 1.0"
    assert "entry_points.txt is malformed" in listing[-1]["error"]


def test_host_plugins_gives_up_on_an_import_that_hangs(tmp_path, monkeypatch, capsys):
    install(tmp_path, "hangs", "import time; time.sleep(60)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(plugins, "IMPORT_SECONDS", 0.05)
    plugins.run([])
    assert "plugin hangs was still being imported after 0.05 s" in capsys.readouterr().out


def test_they_stop_no_server_that_does_not_name_them(site, tiny_checkpoint):
    with Server(tiny_checkpoint(), "--threads=1", "--plugins=chatty") as server:
        assert server.complete("a", max_tokens=1)["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize(
    ("name", "problem"),
    [("exits", "plugin exits cannot be loaded"), ("garbled", "garbled 1.0: its entry_points.txt")],
)
def test_a_server_that_names_one_stops_with_one_line(site, name, problem):
    assert problem in only_error(run_host("serve", "/no/model", "--plugins", name))
