"""`make install-check`: installs the last commit as a stranger would, outside the checkout.

The host's third-party dependencies are installed once, in the user's cache folder, and the new
environments import them from there.
"""

import json
import os
import shutil
import subprocess
import sysconfig
import tarfile
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hookhost/install-check")
CONSTRAINTS = "-c", ROOT / "constraints.txt"

# For each plugin, a family that it serves, and its further flags.
PLUGINS = {
    "scheduler_compute_share": ["llama"],
    "worker_ext": ["llama"],
    "ple_offload": ["gemma4"],
    "engine_compat": ["llama", "--engine=fake_engines:Vllm032", '--engine-args={"journal": "j"}'],
    "kv_nixl": ["llama"],
    "gguf": ["llama"],
    "pooling": ["llama"],
    "quantized": ["llama"],
    "speculate": ["llama"],
    "anthropic_api": ["llama"],
    "lora": ["llama"],
    "vision": ["llama"],
    "fair_share": ["llama"],
    "kv_disk": ["llama", "--kv-disk-path=kv"],
    "watermark": ["llama", "--watermark-key=secret"],
}
TESTED_IN_A_CLONE = "lora", "pooling", "vision"
"""Their tests need a clone's helpers, and the peers in the `dev` extra."""
FOLDERS = {
    file.parent.name: file.parent.relative_to(ROOT)
    for place in ("plugins", "examples/plugins")
    for file in (ROOT / place).glob("*/pyproject.toml")
}
KINDS = "scheduler kv-connector worker generate model logits route middleware command"
SERVE = """
import sys, tempfile
from pathlib import Path
import host
from hookspecs.testing import Server
from hookspecs.testing.tiny import build_tiny

assert Path(host.__file__).is_relative_to(sys.prefix)
with tempfile.TemporaryDirectory() as folder:
    with Server(build_tiny(sys.argv[1], Path(folder)), *sys.argv[2:]) as server:
        reply = server.complete("Hello", max_tokens=4, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == 4
        asked = {"input": "Hello", "max_output_tokens": 4}
        assert server.http.post("/v1/responses", json=asked).json()["object"] == "response"
        print(server.log)
"""


class Environment:
    def __init__(self, folder):
        self.folder = folder
        self.site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        if not (folder / "bin/pip").exists():
            venv.create(folder, with_pip=True, symlinks=True)

    def run(self, program, *arguments, cwd=None, **variables):
        inherited = {key: value for key, value in os.environ.items() if key[:6] != "PYTHON"}
        result = subprocess.run(
            [self.folder / "bin" / program, *arguments],
            cwd=cwd or self.folder,
            env=inherited | variables,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def install(self, *what):
        self.run("pip", "install", "--no-compile", *CONSTRAINTS, *what)

    def plugins(self):
        """Each one's error, leaving out the bundled ones that load."""
        listed = json.loads(self.run("host", "plugins", "--json"))
        return {one["name"]: one["error"] for one in listed if one["error"] or not one["bundled"]}

    def test(self, folder):
        print(self.run("python", "-m", "pytest", "-q", "-rs", cwd=folder))


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    return folder


@pytest.fixture(scope="module")
def shared(clone):
    project = tomllib.loads((clone / "pyproject.toml").read_text())["project"]
    (environment := Environment(SHARED)).install(*project["dependencies"], "pytest", "build")
    return environment


@pytest.fixture(scope="module")
def dist(clone, shared, tmp_path_factory):
    """Each wheel is built from its sdist."""
    folder = tmp_path_factory.mktemp("dist")
    for source in clone, *(clone / place for place in FOLDERS.values()):
        shared.run("python", "-m", "build", "--outdir", folder, source)
    return folder


@pytest.fixture(scope="module", params=["wheel", "git"])
def source(request, clone, dist):
    """Gives what to hand to pip, for a plugin or else for the host."""

    def wheel(plugin=None):
        [found] = dist.glob(f"hookhost_{plugin}-*.whl" if plugin else "hookhost-*.whl")
        return found

    def git(plugin=None):
        return f"git+{clone.as_uri()}" + (f"#subdirectory={FOLDERS[plugin]}" if plugin else "")

    return {"wheel": wheel, "git": git}[request.param]


@pytest.fixture(scope="module")
def with_host(source, shared, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("environment"))
    (environment.site / "shared.pth").write_text(str(shared.site))
    environment.install(source())
    return environment


@pytest.fixture
def environment(with_host):
    """It has the host, and what a test adds is removed after it."""

    def installed():
        return {one.name.partition("-")[0] for one in with_host.site.glob("*.dist-info")}

    before = installed()
    yield with_host
    if added := installed() - before:
        with_host.run("pip", "uninstall", "--yes", *added)


def test_the_archives_are_complete(clone, dist):
    def tracked(pattern):
        return {str(path.relative_to(clone)) for path in clone.glob(pattern)}

    [wheel], [sdist] = dist.glob("hookhost-*.whl"), dist.glob("hookhost-*.tar.gz")
    with zipfile.ZipFile(wheel) as built, tarfile.open(sdist) as sources:
        bundled = [
            path.partition("/src/")[2]
            for path in tracked("plugins/*/src/**/*.py") | tracked("plugins/*/src/*/py.typed")
            if path.split("/")[1] not in PLUGINS
        ]
        assert set() < {*bundled} < {*bundled, *tracked("*/py.typed")} < {*built.namelist()}
        names = {name.partition("/")[2] for name in sources.getnames()}
        assert set() < tracked("host/ops/csrc/*.[ch]") < names
    assert FOLDERS.keys() == PLUGINS.keys()


def test_the_host_serves_on_its_kernels(environment):
    assert environment.plugins() == {}
    assert "with ops native" in environment.run("python", "-c", SERVE, "llama")


@pytest.mark.parametrize(
    ("family", "plugin"),
    [
        ("gemma4", "gemma4"),
        ("qwen3_5", "qwen_hybrids"),
        ("qwen4_exp", "qwen_hybrids"),
        ("phi3", "llama_variants"),
        ("granite", "transformers_fallback"),
    ],
)
def test_the_host_alone_serves_the_bundled_families(environment, family, plugin):
    assert f"the family from plugin {plugin}" in environment.run("python", "-c", SERVE, family)


@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_plugin_serves(environment, source, clone, plugin):
    environment.install(source(plugin))
    assert environment.plugins() == {plugin: None}
    engines = str(clone / "plugins/engine_compat/tests/site")
    arguments = *PLUGINS[plugin], f"--plugins={plugin}"
    log = environment.run("python", "-c", SERVE, *arguments, PYTHONPATH=engines)
    assert f"plugins {plugin}" in log


@pytest.mark.parametrize("source", ["wheel"], indirect=True)
@pytest.mark.parametrize("plugin", [name for name in PLUGINS if name not in TESTED_IN_A_CLONE])
def test_a_plugin_passes_its_own_tests_alone(environment, source, clone, plugin, tmp_path):
    environment.install(source(plugin))
    assert environment.plugins() == {plugin: None}
    shutil.copytree(clone / FOLDERS[plugin] / "tests", tmp_path / "tests")
    environment.test(tmp_path)


@pytest.mark.parametrize("source", ["wheel"], indirect=True)
@pytest.mark.parametrize("kind", KINDS.split())
def test_a_new_plugin_passes_its_own_tests_alone(environment, kind, tmp_path):
    environment.run("host", "new-plugin", tmp_path / "novel", "--kind", kind)
    environment.install(tmp_path / "novel")
    environment.test(tmp_path / "novel")
