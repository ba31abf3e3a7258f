"""Every init that returned gets one destroy, in reverse order, on one rank and on two."""

import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from torch import distributed

from hookhost_worker_ext.extensions import Extensions
from hookspecs import ConfigError, RequestError
from hookspecs.testing import FakeWorker, wait_until
from hookspecs.testing.suites import WorkerSuite
from host import LLM

A_BEGINS = ["A prepare, group False", "A init, model None"]


class TestConformance(WorkerSuite):
    plugin = "worker_ext"

    @pytest.fixture
    def options(self):
        yield {"worker_extension_cls": ["sample_extensions.A", "sample_extensions.Sampler"]}
        if distributed.is_initialized():  # The group of one lasts as long as its process.
            distributed.destroy_process_group()


class Scene:
    def __init__(self, ranks, folder):
        self.ranks, self._folder = ranks, folder

    def journals(self):
        files = [self._folder / str(rank) for rank in range(self.ranks)]
        return [file.read_text().splitlines() if file.exists() else [] for file in files]

    def all_noted(self, line):
        return all(line in journal for journal in self.journals())

    def serve(self, model, *names):
        command = [sys.executable, "-m", "host", "serve", model, "--port=0", "--plugins=worker_ext"]
        command += [f"--worker-extension-cls=sample_extensions.{name}" for name in names]
        command += [f"--tensor-parallel-size={self.ranks}"]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        return self.process


@pytest.fixture(params=[1, 2])
def scene(request, tmp_path, monkeypatch):
    monkeypatch.setenv("JOURNAL", str(tmp_path))
    before = psutil.Process().children()
    yield (scene := Scene(request.param, tmp_path))
    if hasattr(scene, "process"):
        scene.process.kill()
        scene.process.wait()
    assert psutil.Process().children() == before


@pytest.mark.slow
def test_engines_in_one_process_see_only_their_own_extensions(scene, tiny_checkpoint):
    def start(name):
        return LLM(
            tiny_checkpoint(),
            device="cpu",
            plugins=["worker_ext"],
            worker_extension_cls=f"sample_extensions:{name}",
            tensor_parallel_size=scene.ranks,
        )

    expected = []
    for name in "ABA" if scene.ranks == 1 else "A":
        with start(name) as llm:
            if name == "A":
                total = [sum(range(scene.ranks + 1))]
                assert llm.collective_rpc("describe", args=[b"1"], kwargs={"x": 2}) == [
                    [rank, rank, "cpu", total, [b"1"], {"x": 2}] for rank in range(scene.ranks)
                ]
                expected += [*A_BEGINS, "A loaded 39", "A destroy"]
            else:
                assert llm.collective_rpc("only_in_b") == [False]
                expected += ["B init", "B destroy"]
            with pytest.raises(RequestError, match=r"(?s)not a public method.*plugin worker_ext"):
                llm.collective_rpc("only_in_b" if name == "A" else "describe")
            llm.close()
    assert scene.journals() == [expected] * scene.ranks


@pytest.mark.exhaustive
def test_repeated_signals_and_faulty_destroys_skip_no_destroy(scene, tiny_checkpoint):
    server = scene.serve(tiny_checkpoint(), "A", "DestroyRaises", "DestroyHangs", "B")
    assert "Serving" in server.stderr.readline()
    processes = [psutil.Process(server.pid), *psutil.Process(server.pid).children()]
    server.terminate()
    wait_until(lambda: scene.all_noted("DestroyHangs destroy"))
    for process in processes:
        process.terminate()
    server.send_signal(signal.SIGINT)
    log = server.communicate(timeout=60)[1]
    assert server.returncode == 0, log
    begun = [*A_BEGINS, "DestroyRaises init", "DestroyHangs init", "B init", "A loaded 39"]
    ended = ["B destroy", "DestroyHangs destroy", "DestroyRaises destroy", "A destroy"]
    assert scene.journals() == [begun + ended] * scene.ranks
    assert log.count("Abandoned DestroyHangs.destroy_worker_extension") == scene.ranks
    assert log.count("OSError: the handle is stale") == scene.ranks
    assert not any(process.is_running() for process in processes)


@pytest.mark.slow_after(1)
def test_a_failed_init_undoes_those_that_returned(scene, tiny_checkpoint):
    server = scene.serve(tiny_checkpoint(), "A", "InitRaises")
    log = server.communicate(timeout=120)[1]
    assert server.returncode == 1, log
    assert log.endswith("InitRaises.init_worker_extension raised OSError: no such device\n"), log
    *others, last = scene.journals()
    assert last == [*A_BEGINS, "A destroy"]
    assert all(journal[-1] == "A destroy" and journal.count("A destroy") == 1 for journal in others)


@pytest.mark.slow_after(1)
def test_weights_that_fail_to_load_undo_every_init(scene, tiny_checkpoint, tmp_path):
    broken = shutil.copytree(tiny_checkpoint(), tmp_path / "broken")
    (broken / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    server = scene.serve(broken, "B", "Lags")
    log = server.communicate(timeout=120)[1]
    assert (server.returncode, len(log.splitlines()), "cannot read" in log) == (1, 1, True), log
    life = ["Lags prepare, group False", "B init", "Lags init, model None"]
    life += ["Lags destroy", "B destroy"]
    assert scene.journals() == [life] * scene.ranks


@pytest.mark.slow
def test_sigterm_during_an_init_that_is_stuck_undoes_the_earlier_ones(scene, tiny_checkpoint):
    server = scene.serve(tiny_checkpoint(), "A", "InitSticks")
    wait_until(lambda: scene.all_noted("InitSticks stuck"))
    server.terminate()
    server.wait(60)
    assert scene.journals() == [[*A_BEGINS, "InitSticks stuck", "A destroy"]] * scene.ranks


def test_an_extension_gets_the_device_that_is_chosen_after_its_prepare():
    class Worker(FakeWorker):
        device, tp_group = "cpu", "a group"

    with Worker() as worker:
        extensions = Extensions(["sample_extensions.Placed"], worker)
        extensions.prepare()
        worker.device = "cuda:1"
        extensions.init()
        assert extensions.call("place", [], {}) == "cuda:1"


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("Missing", "cannot import sample_extensions.Missing: AttributeError"),
        ("note", "sample_extensions.note is not a class"),
        ("WrongSignature", "WrongSignature.init_worker_extension must .* only self"),
        ("Asynchronous", "Asynchronous.destroy_worker_extension is async"),
        ("Misspelt", "did you mean init_worker_extension"),
        ("HasRank", "HasRank defines rank"),
        ("A AlsoDescribes", "sample_extensions.A and .*AlsoDescribes both define describe"),
        ("B B", "B is named twice"),
    ],
)
def test_a_class_that_would_not_work_is_named(names, message):
    with pytest.raises(ConfigError, match=message):
        Extensions([f"sample_extensions.{name}" for name in names.split()], FakeWorker())
