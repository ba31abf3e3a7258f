"""What clients see when a server is told to stop, gets stuck, or loses a process."""

import json
import shutil
import signal
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from hookspecs.testing import Server, wait_until
from host.runtime.shutdown import DRAIN_NOTICE_SECONDS
from support import events
from support.oracle import edit_config

ERROR_SECONDS = 5
HEALTH_SECONDS = 1
TOKENS = 80


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Scene:
    """A server with two slots, and the processes that it has started."""

    def __init__(self, server, folder, pool):
        self.server, self.folder, self.pool = server, folder, pool
        api = psutil.Process(server.process.pid)
        self.everyone = [api, *api.children(recursive=True)]
        self.processes = {f"rank {n}": rank for n, rank in enumerate(server.ranks)} | {"api": api}
        if tables := server.ranks[0].children():
            [self.processes["table"]] = tables
        assert {*self.everyone} == {*self.processes.values()}

    @contextmanager
    def braking(self, how):
        (self.folder / how).touch()
        yield
        (self.folder / how).unlink()

    def noted(self, name):
        return (self.folder / name).exists()

    def ask(self, stream=False):
        """The reply, or the last event of a stream, or an error of the connection."""
        body = {"prompt": "abc", "max_tokens": TOKENS, "ignore_eos": True, "stream": stream}
        body |= {"stream_options": {"include_usage": True}} if stream else {}
        try:
            text = self.server.http.post("/v1/completions", json=body).text
        except httpx.TransportError as error:
            return {"error": {"message": f"the connection broke: {error!r}"}}
        return [*events(text.split("\n"))][-1] if text.startswith("data:") else json.loads(text)

    def open_clients(self):
        """A streaming and a whole request that run, and one of each that waits."""
        clients = [self.pool.submit(self.ask, stream) for stream in (True, False)]
        wait_until(lambda: self.server.metric("num_requests_running") == 2)
        clients += [self.pool.submit(self.ask, stream) for stream in (True, False)]
        wait_until(lambda: self.server.metric("num_requests_waiting") == 2)
        return clients

    def begin_drain(self, clients):
        self.server.process.terminate()
        wait_until(self.refuses_connections)
        assert not any(client.done() for client in clients)

    def refuses_connections(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.server.http.base_url.port))

    def complaint(self):
        response = self.server.http.get("/health", timeout=ERROR_SECONDS)
        return response.status_code == 503 and response.json()["error"]["message"]

    def leaves_nothing(self):
        wait_until(lambda: all(map(is_gone, self.everyone)), 30)
        return self.refuses_connections() and not [*self.folder.glob("hookhost-*")]


@pytest.fixture(scope="module")
def start(tiny_checkpoint, samples):
    @contextmanager
    def start(*flags, ranks=1, table=False):
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(4) as pool:
            flags += "--threads=1", "--max-num-seqs=2", f"--tensor-parallel-size={ranks}"
            flags += "--plugins=brake" + ",ple_offload" * table, f"--brake-folder={folder}"
            with Server(tiny_checkpoint("gemma4"), *flags, env={"TMPDIR": folder}) as server:
                assert [*Path(folder).glob("hookhost-*")]
                scene = Scene(server, Path(folder), pool)
                try:
                    yield scene
                finally:
                    for process in scene.everyone:
                        with suppress(psutil.NoSuchProcess):
                            process.kill()

    return start


def errors_of(clients, seconds):
    deadline = time.monotonic() + seconds
    replies = [client.result(max(deadline - time.monotonic(), 0)) for client in clients]
    return [reply["error"]["message"] for reply in replies]


@pytest.mark.parametrize(
    ("victim", "ranks", "reason"),
    [
        ("api", 2, "the connection broke"),
        ("rank 0", 1, "the engine stopped: its process got signal 9"),
        ("rank 1", 2, "the engine stopped: rank 1 "),
        ("table", 1, "the engine stopped: plugin ple_offload: "),
    ],
)
@pytest.mark.slow_after(1)
def test_a_killed_process_gives_every_client_an_error(start, victim, ranks, reason):
    with start(ranks=ranks, table=True) as scene, scene.braking("slow"):
        clients = scene.open_clients()
        maps = [part.path for one in scene.everyone for part in one.memory_maps()]
        segments = [Path(path) for path in maps if path.startswith("/dev/shm/")]
        if victim == "table":  # A drain must not hide a failure.
            scene.begin_drain(clients)
        with scene.braking("linger"):  # No error may wait for a clean-up.
            scene.processes[victim].kill()
            errors = errors_of(clients, ERROR_SECONDS)
        assert all(reason in text for text in errors), errors
        assert scene.leaves_nothing()
        assert segments and not any(segment.exists() for segment in segments)
        assert all(scene.noted(f"clean {n}") for n in range(ranks) if victim != f"rank {n}")
        assert "Traceback" not in scene.server.log, scene.server.log
        if victim != "api":
            assert scene.server.process.wait() == 1
            assert scene.server.log.splitlines()[-1].startswith(f"error: {reason}")


@pytest.mark.slow
def test_a_suspended_rank_does_not_outlive_a_killed_server(start):
    with start() as scene:
        scene.processes["rank 0"].suspend()
        wait_until(lambda: scene.processes["rank 0"].status() == psutil.STATUS_STOPPED)
        scene.processes["api"].kill()
        assert scene.leaves_nothing() and scene.noted("clean 0")


@pytest.mark.slow
def test_a_long_step_that_makes_progress_is_no_alarm(tiny_checkpoint, tmp_path):
    shutil.copy(tiny_checkpoint() / "config.json", tmp_path)
    edit_config(tmp_path, hidden_size=512, intermediate_size=2048, num_hidden_layers=48)
    flags = "--load-format=dummy", "--threads=1", "--max-num-batched-tokens=4096"
    with Server(tmp_path, *flags, "--health-timeout=2") as server, ThreadPoolExecutor() as pool:
        for length in 500, 1000, 2000, 4000:  # Until a step is long on this machine.
            began = time.monotonic()
            reply = pool.submit(server.complete, [length % 99] * length, max_tokens=1)
            wait_until(lambda r=reply: server.http.get("/health").raise_for_status() and r.done())
            if time.monotonic() - began > 4:
                return
    pytest.skip("no step is long on this machine")


@pytest.mark.slow
def test_a_rank_that_alone_gets_sigterm_stops_the_server(start):
    with start() as scene:
        scene.processes["rank 0"].terminate()
        assert scene.server.process.wait(30) == 1
        assert scene.server.log.endswith("error: the engine stopped: it got SIGTERM\n")
        assert scene.leaves_nothing() and scene.noted("clean 0")


@pytest.mark.slow
def test_a_second_signal_stops_a_stuck_and_suspended_engine_at_once(start):
    with start() as scene, scene.braking("slow"):
        clients = scene.open_clients()
        with scene.braking("hang"):
            wait_until(lambda: scene.noted("stuck"))
            scene.processes["rank 0"].suspend()
            scene.begin_drain(clients)
            scene.server.process.send_signal(signal.SIGINT)
            assert scene.server.process.wait(2.5) == 0
        assert all("shutting down" in text for text in errors_of(clients, 1))
        assert scene.leaves_nothing() and scene.noted("clean 0")


@pytest.mark.slow
def test_the_deadline_ends_requests_and_a_second_signal_a_deadlocked_engine(start):
    with start("--shutdown-timeout=0.5") as scene, scene.braking("slow"):
        server, clients = scene.server, scene.open_clients()
        address = "127.0.0.1", server.http.base_url.port
        with scene.braking("deadlock"), socket.create_connection(address, ERROR_SECONDS) as dawdler:
            dawdler.sendall(b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
            wait_until(lambda: scene.noted("stuck") and server.http.get("/version"))
            (engine := scene.processes["rank 0"]).suspend()
            server.process.terminate()
            assert all("shutting down" in text for text in errors_of(clients, ERROR_SECONDS))
            assert not dawdler.recv(1)
            wait_until(lambda: engine.status() != psutil.STATUS_STOPPED, 30)  # It is told to stop.
            server.process.terminate()
            assert server.process.wait(ERROR_SECONDS) == 0
        assert scene.leaves_nothing() and not scene.noted("clean 0")
        assert "Giving 5 open request(s) 0.5 s to finish" in server.log
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def scene(start):
    """The tests from here on share it."""
    flags = "--admin", f"--health-timeout={HEALTH_SECONDS}"
    with start(*flags, ranks=2, table=True) as scene:
        yield scene


def complains_in_time(scene):
    complaint = wait_until(scene.complaint, HEALTH_SECONDS + ERROR_SECONDS)
    assert "--health-timeout" in complaint
    return complaint


@pytest.mark.parametrize(("rank", "who"), [(0, "the engine"), (1, "rank 1")])
@pytest.mark.slow
def test_an_idle_rank_that_is_suspended_fails_health_until_it_goes_on(scene, rank, who):
    with scene.server.stalled(rank):
        metrics = scene.pool.submit(scene.server.http.get, "/metrics")
        assert "has made no progress" in complains_in_time(scene)
        wait_until(lambda: scene.complaint().startswith(who), ERROR_SECONDS)
        assert metrics.result(ERROR_SECONDS).status_code == (200 if rank else 503)
    wait_until(lambda: not scene.complaint(), ERROR_SECONDS)


@pytest.mark.slow
def test_a_policy_that_hangs_fails_health_until_it_returns(scene):
    with scene.braking("hang"):
        reply = scene.pool.submit(scene.server.complete, "abc", max_tokens=1)
        assert complains_in_time(scene).startswith("the engine has made no progress")
    assert reply.result()["choices"]
    wait_until(lambda: not scene.complaint(), ERROR_SECONDS)
    assert "ERROR /health fails: " in scene.server.log and "/health passes" in scene.server.log


def test_a_long_call_and_a_pause_are_no_alarm(scene):
    post = scene.server.http.post
    assert post("/pause").is_success
    call = scene.pool.submit(post, "/sleep", params={"seconds": 1.5 * HEALTH_SECONDS})
    wait_until(lambda: scene.complaint() or call.done())
    assert call.done() and call.result().is_success
    later = time.monotonic() + 1.5 * HEALTH_SECONDS
    assert wait_until(lambda: scene.complaint() or time.monotonic() > later) is True
    assert post("/resume").is_success


def test_requests_drain_whole_though_every_process_gets_sigterm(scene):
    """It ends the server, so it comes last."""
    with scene.braking("slow"):
        clients = scene.open_clients()
        for process in scene.everyone[1:]:
            process.terminate()
        scene.begin_drain(clients)
        later = time.monotonic() + 1.25 * DRAIN_NOTICE_SECONDS
        wait_until(lambda: time.monotonic() > later or all(client.done() for client in clients))
    assert [client.result()["usage"]["completion_tokens"] for client in clients] == [TOKENS] * 4
    assert scene.server.process.wait(10) == 0
    assert scene.leaves_nothing()
    assert scene.noted("clean 0") and scene.noted("clean 1")
    assert "Traceback" not in scene.server.log
