"""What the commands make of what people type. No server runs."""

import io
import socket

import pytest

from hookspecs import ConfigError
from host.cli import chat, main
from host.cli.values import choose_workloads


@pytest.fixture
def error_of(monkeypatch, tmp_path):
    """Runs `host` in this process and in an empty folder, and gives its last words."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("host.cli.configure_logging", lambda: None)

    def run(line):
        monkeypatch.setattr("sys.argv", ["host", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code

    return run


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("new_plugin", "new-plugin"),
        ("serve --plugin fair_share", "--plugins"),
        ("serve --no-enable-prefix-cache", "--no-enable-prefix-caching"),
        ("serve --dtype BF16", "bfloat16"),
        ("chat --temprature=1", "--temperature"),
        ("plugins --jsn", "--json"),
        ("new-plugin mine --kind kv_connector", "kv-connector"),
        ("bench --rouds 3", "--rounds"),
        ("bench --workloads a,d00", "D0"),
        ("simulate --polcy default", "--policy"),
        ("simulate --max-num-seq 1", "--max-num-seqs"),
        ("simulate --policy defalt", "default"),
        ("simulate --workloads mixed", "mix"),
    ],
)
def test_a_misspelt_word_names_the_nearest_right_one(error_of, line, meant):
    assert error_of(line).endswith(f"; did you mean {meant}?")


def test_workloads_may_be_listed_loosely_but_not_left_out():
    assert choose_workloads(" b,,MIX, B,\r", ["mix", "A", "B"]) == ["B", "mix"]
    with pytest.raises(ConfigError, match="unknown workload ','"):
        choose_workloads(",", ["A"])


def test_a_run_that_fails_leaves_its_files_as_they_were(error_of, tmp_path):
    (tmp_path / "old.html").write_text("kept")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{unused.getsockname()[1]}"
        outputs = "--json new.json --plot new.png --report old.html"
        assert f"no answer from http://{url}" in error_of(f"bench {url} {outputs}")
        assert "no answer" in error_of(f"simulate --fit {url} --costs new.json")
        assert "cannot write no/such.json" in error_of(f"bench {url} --json no/such.json")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.html": "kept"}


@pytest.fixture
def converse(monkeypatch):
    """Pipes bytes into `host chat`, whose server always reasons. Gives the last history sent."""
    histories = []

    async def stream(self, path, body):
        histories.append([message["content"] for message in body["messages"]])
        for delta in {"reasoning": "[b]Hm\x1b", "content": None}, {"content": "Yes"}:
            yield {"choices": [{"delta": delta}]}

    def run(typed):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8", newline="\n"))
        chat.run(["--model", "any"])
        return histories[-1]

    monkeypatch.setattr("host.common.http_client.Remote.stream", stream)
    return run


def test_chat_shows_reasoning_dimmed_on_stderr_and_forgets_it(converse, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert converse(b"One\nTwo\n") == ["One", "Yes", "Two"]
    shown = capsys.readouterr()
    assert shown.out == "Yes\nYes\n"
    assert shown.err == "\x1b[2m[b]Hm\x1b[0m\n" * 2


def test_chat_reads_questions_that_were_saved_on_windows(converse):
    assert converse("One\r\n\r\nZoë\r\n".encode("utf-8-sig")) == ["One", "Yes", "Zoë"]
