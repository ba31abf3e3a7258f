"""How the processes start and end."""

import shutil
import signal
import socket
import tempfile
from pathlib import Path

import psutil
import pytest

from hookspecs.testing import Server
from support import only_error, run_host

pytestmark = pytest.mark.usefixtures("samples")

FULL_LIFE = [
    "FirstWorker init",
    "SecondWorker init",
    "SecondWorker destroy",
    "SecondWorker deferred",
    "FirstWorker destroy",
    "FirstWorker deferred",
]


class Scene:
    """A server with two worker plugins that keep a journal, and a temporary folder of its own."""

    def __init__(self, model, temp, journal):
        self.model, self.temp, self._journal = model, temp, journal
        self.flags = ["--plugins", "first_worker,second_worker,shortest_first"]
        self.flags += ["--first-journal", str(journal), "--second-journal", str(journal)]

    def start(self, *flags):
        server = Server(self.model, *self.flags, *flags)
        [self.engine] = psutil.Process(server.process.pid).children()
        assert list(self.temp.glob("hookhost-*"))
        return server

    @property
    def journal(self):
        return self._journal.read_text().splitlines()

    def engine_is_gone(self):
        try:
            return self.engine.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True


@pytest.fixture
def scene(tiny_checkpoint, tmp_path, monkeypatch):
    with tempfile.TemporaryDirectory() as temp:
        monkeypatch.setenv("TMPDIR", temp)
        yield Scene(tiny_checkpoint(), Path(temp), tmp_path / "journal")
        assert not list(Path(temp).glob("hookhost-*"))


def test_a_signal_stops_an_idle_server_in_order_and_without_a_drain(scene):
    with scene.start("--shutdown-timeout=600") as server:
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0
    assert scene.journal == FULL_LIFE
    assert scene.engine_is_gone()
    assert server.complaints == []


def test_a_plugin_can_stop_the_server(scene):
    with scene.start() as server:
        server.http.post("/fail")
        assert server.process.wait(30) == 1
    assert server.log.endswith("error: the engine stopped: plugin shortest_first: told to fail\n")
    assert scene.journal == FULL_LIFE


@pytest.mark.slow
def test_a_destroy_that_raises_does_not_stop_the_others(scene):
    with scene.start("--fault", "destroy_raises") as server:
        assert server.stop() == 0
    assert scene.journal == FULL_LIFE
    assert "plugin second_worker failed in host_worker_destroy" in server.log


def test_an_init_that_raises_gets_no_destroy(scene):
    result = run_host("serve", scene.model, "--port", "0", *scene.flags, "--fault", "init_raises")
    assert result.returncode == 1, result.stderr
    assert result.stderr.endswith(
        "second_worker failed in host_worker_init: OSError: init went wrong\n"
    )
    assert scene.journal == [line for line in FULL_LIFE if line != "SecondWorker destroy"]


def test_plugins_are_destroyed_when_the_weights_then_fail_to_load(scene, tmp_path):
    broken = shutil.copytree(scene.model, tmp_path / "broken")
    (broken / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert "cannot read" in only_error(run_host("serve", broken, "--port", "0", *scene.flags))
    assert scene.journal == FULL_LIFE


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("serve /no/such/model --port 0", "/no/such/model does not exist"),
        ("serve . --port 0", "has no config.json"),
        ("serve no-such/model --port 0", "no-such/model is not a folder, and the hub did not"),
        ("serve --max-num-seq 4", "did you mean --max-num-seqs?"),
        ("serve --port http", "--port 'http'"),
        ("serve --plugins nope", "unknown plugin 'nope'"),
        ("serve --admin --host 0.0.0.0", "needs --api-key"),
        ("serve no-such.gguf --port 0", "plugin gguf: no-such.gguf does not exist"),
        ("swerve", "did you mean serve?"),
        ("bench --workloads Z", "unknown workload 'Z'"),
    ],
)
@pytest.mark.slow_after(3)
def test_a_mistake_gives_one_line(arguments, message, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert message in only_error(run_host(*arguments.split()))


def test_a_busy_port_gives_one_line(tiny_checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = only_error(run_host("serve", tiny_checkpoint(), "--port", port))
    assert f"127.0.0.1:{port}: Address already in use" in line
