"""Flags and config files."""

from types import SimpleNamespace

import pytest

from hookspecs import Config, ConfigError
from host.cli.serve import parse_settings
from host.common import machine
from host.common.options import options_of

pytestmark = pytest.mark.usefixtures("samples")

FILE = """\
model = "some/model"
max-num-seqs = 4
enable_prefix_caching = false

[plugins.all-types]
share = 0.25
peers = ["a"]
"""


def parse(line):
    return parse_settings(line.split())


def test_each_type_of_option_becomes_a_flag():
    settings = parse(
        "--plugins all-types --share 1e-1 some/model --label 007 --no-loud --peers a:1,2 --peers c "
        '--sizes 1,2 --folder /a --extra {"x":1} --served-model-name 123 --no-enable-prefix-caching'
    )
    assert settings.plugins["all_types"] == {
        "share": 0.1,
        "label": "007",
        "loud": False,
        "peers": ("a:1", "2", "c"),
        "folder": "/a",
        "limit": float("inf"),
        "sizes": (1, 2),
        "extra": {"x": 1},
    }
    assert settings.config == Config(
        model="some/model", served_model_name="123", enable_prefix_caching=False
    )
    assert parse("--plugins all_types --share auto").plugins["all_types"]["share"] == "auto"


def test_help_shows_a_plugin_s_flags(capsys):
    with pytest.raises(SystemExit):
        parse("--plugins all_types --help")
    assert "50% or so. Default: 0.5." in capsys.readouterr().out


def test_every_option_of_the_host_is_described():
    assert all(option.help for option in options_of(Config).values())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--max-num-seqs 0", "--max-num-seqs 0: expected a whole number that is at least 1$"),
        ("--dtype int4", "--dtype 'int4'.*bfloat16"),
        ("--metrics-prefix a-b", "--metrics-prefix"),
        ("--api-key=", "--api-key"),
        ("--share 0.5", "--share; it is a flag of plugin all_types, so add"),
        (
            "--plugins all_types --share nan",
            "all_types: --share nan: expected a finite number, or auto",
        ),
        ("--plugins all_types --share auto --no-loud", "all_types: --share auto needs --loud"),
        ("--max-num-seqs 9 --max-num-batched-tokens 8", "9 exceeds --max-num-batched-tokens 8"),
        ("--max-model-len 99 --kv-cache-tokens 64", "99 exceeds --kv-cache-tokens 64"),
        ("--tensor-parallel-size 3 --nnodes 2", "must be a multiple of --nnodes 2"),
        ("--node-rank 1", "--node-rank 1 is not below --nnodes 1"),
        ("one --model another", "two models"),
        ("--config /no/such.toml", "cannot read /no/such.toml"),
    ],
)
def test_a_bad_flag_is_named(line, message):
    with pytest.raises(ConfigError, match=message):
        parse(line)


def test_defaults_move_to_suit_what_was_given():
    assert parse("--max-num-batched-tokens 16").config.max_num_seqs == 16
    assert parse("--max-num-seqs 1000").config.max_num_batched_tokens == 1000


@pytest.mark.parametrize("text", [FILE, "\ufeff" + FILE.replace("\n", "\r\n\r\n")])
def test_a_file_gives_options_and_plugins_and_flags_win(tmp_path, text):
    path = tmp_path / "host.toml"
    path.write_bytes(text.encode())
    settings = parse(f"--config {path} --max-num-seqs 2 --label x")
    assert settings.config == Config(
        model="some/model", max_num_seqs=2, enable_prefix_caching=False
    )
    options = settings.plugins["all_types"]
    assert (options["share"], options["peers"], options["label"]) == (0.25, ("a",), "x")
    assert list(parse(f"--config {path} --plugins outer").plugins) == ["outer"]


@pytest.mark.parametrize("value", ['["outer", "all-types"]', '"outer, all-types"'])
def test_a_file_may_list_its_plugins(tmp_path, value):
    (path := tmp_path / "host.toml").write_text(f"plugins = {value}")
    assert list(parse(f"--config {path}").plugins) == ["outer", "all_types"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prot = 1", r"unknown key 'prot'; did you mean port\?"),
        ("port = ", "host.toml: Invalid value"),
        ('port = "80"', "--port '80': this is text; write 80 without quotes"),
        ("max-num-seqs = 1\nmax_num_seqs = 2", "given twice"),
        ('plugins = ["all_types"]\nshare = 0.1', r"share belongs in \[plugins.all_types\]"),
        ("[plugins.all_type]", "did you mean all_types"),
        ('pluggins = ["all_types"]', r"did you mean plugins\?"),
        ("[plugin.all_types]\nshare = 0.1", r"did you mean plugins\?"),
        ("[all-types]\nshare = 0.1", r"did you mean \[plugins.all_types\]"),
        ("[plugins.all_types]\nshar = 0.1", r"did you mean share\?"),
        ("[plugins.all_types]\nplugins = []", "plugins belongs in the top level"),
        ("plugins = 3", "plugins must be"),
    ],
)
@pytest.mark.slow_after(2)
def test_a_bad_file_is_explained(tmp_path, text, message):
    (tmp_path / "host.toml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        parse(f"--config {tmp_path / 'host.toml'}")


def test_cgroup_limits_bound_cores_and_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert machine.usable_cores(tmp_path) == 64
    assert machine.free_memory(tmp_path) > 0
    (tmp_path / "cpu.max").write_text("250000 100000\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert machine.usable_cores(tmp_path) == 3
    assert machine.free_memory(tmp_path) == 0


@pytest.mark.parametrize(
    ("limit", "usage", "prefix"),
    [
        ("memory.max", "memory.current", ""),
        ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_"),
    ],
)
def test_a_cgroup_s_other_processes_take_memory_and_its_caches_do_not(
    tmp_path, monkeypatch, limit, usage, prefix
):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=64 << 30))
    (tmp_path / "memory").mkdir()
    (tmp_path / limit).write_text(f"{8 << 30}\n")
    (tmp_path / usage).write_text(f"{7 << 30}\n")
    assert machine.free_memory(tmp_path) == 1 << 30
    stat = f"anon 900\nshmem 50\n{prefix}active_file 20\n{prefix}inactive_file 3\n"
    (tmp_path / usage).with_name("memory.stat").write_text(stat)
    assert machine.free_memory(tmp_path) == (1 << 30) + 23
