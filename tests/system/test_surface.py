import ast
import re
from typing import get_args

import pytest

from hookspecs import Config
from host.common.options import flag, options_of
from surface import snapshot
from surface.source import ROOT, definitions, nodes, own_sources, projects

OWNERS = {ROOT: Config} | snapshot.plugin_options() | snapshot.plugin_options("examples/plugins/*")
each_owner = pytest.mark.parametrize(
    "folder", OWNERS, ids=lambda f: "host" if f == ROOT else f.name
)


def test_the_public_surface_is_as_recorded():
    if problem := snapshot.judge(snapshot.PATH.read_text("utf-8"), snapshot.render()):
        pytest.fail(problem, pytrace=False)


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("b: int = 1", "b: int = 2", "BREAKING"),
        ("b: int = 1", "z: int = 0; b: int = 1", "BREAKING"),
        ("b: int = 1", "b: int = 1; c: int", "BREAKING"),
        ("def f(self, x)", "def f(self, *, x)", "BREAKING"),
        ("def f(self, x)", "def f(self, x, y)", "BREAKING"),
        ("def f(self, x)", "def f(self, y=1, x=2)", "BREAKING"),
        ("def f(self, x)", "def f(self, x, y=1, **more)", "grown"),
        ("def f", "def _f", "BREAKING"),
        ("def f", "async def f", "BREAKING"),
        ("b: int = 1", "b: int = 1; c: int = 2", "grown"),
        ("'Words.'", "'Other words.'; return 1", None),
    ],
)
def test_a_change_is_told_from_an_addition(old, new, verdict):
    def surface(text):
        [one] = definitions(ast.parse(text))
        return "\n".join(snapshot.python_lines("module", one))

    source = "class A(Struct):\n a: int\n b: int = 1\n def f(self, x): 'Words.'"
    problem = snapshot.judge(surface(source), surface(source.replace(old, new)))
    assert verdict in problem if verdict else problem is None


@pytest.mark.parametrize(
    ("new", "verdict"), [("(1, 2)", "grown"), ("(1, 0)", "BREAKING"), ("(2, 1)", "BREAKING")]
)
def test_only_a_higher_minor_version_is_no_break(new, verdict):
    def surface(version):
        [one] = definitions(ast.parse(f"API_VERSION = {version}"))
        return "\n".join(snapshot.python_lines("module", one))

    assert verdict in snapshot.judge(surface("(1, 1)"), surface(new))


def test_the_host_names_nothing_of_a_bundled_plugin():
    entries = projects(".")[ROOT]["entry-points"]
    claimed = [name.partition(".")[2] for name in entries["host.claims"]]
    routes = [line.split()[1] for at in own_sources()[1:] for line in snapshot.routes(at)]
    words = [*entries["host.plugins"], *claimed, *routes, "gemma"]
    assert {"/v1/responses", "qwen3_5", "new-plugin"} < set(words)
    pattern = re.compile("|".join(re.escape(word).replace("_", ".?") for word in words), re.I)
    files = [file for file in (ROOT / "host").rglob("*") if file.suffix in (".py", ".c", ".h")]
    assert [file for file in files if pattern.search(file.read_text("utf-8"))] == []


def test_a_server_has_the_routes_and_metrics_that_were_read_from_the_source(serve):
    http = serve("--admin", "--plugins", "scheduler_compute_share,worker_ext").http
    owners = r"^(?:host|scheduler_compute_share|worker_ext): "
    surface = snapshot.render()

    metrics = re.findall(owners + r"(counter|gauge|histogram) (\w+)", surface, re.MULTILINE)
    served = re.findall(r"# TYPE host:(\w+) (\w+)", http.get("/metrics").text)
    assert {(kind, name) for name, kind in served} == set(metrics)

    paths = re.findall(owners + r"[A-Z]+ (/\S*)", surface, re.MULTILINE)
    statuses = {path: http.options(path).status_code for path in [*paths, "/nowhere"]}
    assert statuses == dict.fromkeys(paths, 405) | {"/nowhere": 404}
    assert "/prefill_fairness" in paths


@each_owner
def test_every_option_is_read(folder):
    kind = OWNERS[folder]
    everything = [
        n for at in (own_sources() if folder == ROOT else [folder / "src"]) for n in nodes(at)
    ]
    own = [n for n in everything if isinstance(n, ast.ClassDef) and n.name == kind.__name__]
    checks = {n for c in own for f in c.body if _named(f, "__post_init__") for n in ast.walk(f)}
    methods = {n for c in own for n in ast.walk(c)}
    read = {
        node.attr
        for node in everything
        if isinstance(node, ast.Attribute) and node not in checks
        if node in methods or ast.unparse(node.value).endswith(("config", "options"))
    }
    assert [name for name in options_of(kind) if name not in read] == []


def _named(node, name):
    return isinstance(node, ast.FunctionDef) and node.name == name


@each_owner
def test_every_option_is_documented(folder):
    page = (folder / ("docs/serving.md" if folder == ROOT else "README.md")).read_text("utf-8")
    mentioned = set(re.findall(r"--(?:no-)?([a-z][a-z-]*)", page))
    options = options_of(OWNERS[folder]).values()
    assert [o.name for o in options if not o.help or flag(o.name)[2:] not in mentioned] == []


@each_owner
def test_every_option_says_whether_it_changes_results(folder):
    def marks(option):
        return [(getattr(note, "extra", None) or {}) for note in get_args(option.type)[1:]]

    options = options_of(OWNERS[folder]).values()
    assert [o.name for o in options if not any("changes_results" in m for m in marks(o))] == []
