"""The plugin in real servers: with ranks, and when a side dies."""

import tempfile
from pathlib import Path

import psutil
import pytest

from hookspecs.testing import Server, only_error, random_prompt, run_host, wait_until

ASKED = {"prompt": [*random_prompt(100), 2, 9], "max_tokens": 8, "seed": 1, "logprobs": 2}
# With a --device, Server hides no GPU, so it is the plugin that hides them from its process.
OFFLOAD = "--threads=1", "--device=cpu", "--plugins=ple_offload"


def tables(server):
    family = psutil.Process(server.process.pid).children(recursive=True)
    return [one for one in family if "hookhost_ple_offload.child" in one.cmdline()]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(autouse=True)
def nothing_is_left(monkeypatch):
    with tempfile.TemporaryDirectory() as temp:
        monkeypatch.setenv("TMPDIR", temp)
        yield
        wait_until(lambda: not list(Path(temp).glob("hookhost-*")), 30)


@pytest.mark.slow
def test_two_ranks_share_one_table_and_a_fault_names_its_rank(tiny_checkpoint):
    folder, ranks = tiny_checkpoint("qwen4_exp"), ("--tensor-parallel-size", "2")
    with Server(folder, "--threads=1", *ranks) as plain:
        expected = plain.complete(**ASKED)["choices"]
    with Server(folder, *OFFLOAD, *ranks, "--ple-fault=gather:raise:20:1") as server:
        [table] = tables(server)
        assert server.complete(**ASKED)["choices"] == expected
        assert table.environ()["CUDA_VISIBLE_DEVICES"] == ""
        assert not any("torch" in part.path for part in table.memory_maps())
        response = server.http.post(
            "/v1/completions", json=ASKED | {"max_tokens": 99, "ignore_eos": True}
        )
        diagnostic = "plugin ple_offload: phase gather, step 20, rank 1: the table process failed"
        assert (response.status_code, diagnostic in response.text) == (503, True)
        assert server.process.wait(30) == 1
    assert sum("ple_offload:" in line for line in server.complaints) == 1, server.log
    assert "Traceback" not in server.log
    assert is_gone(table)


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        ("raise", 1),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(None, 1), ("stall", 1), ("kill", 1), (None, 2), ("kill", 2)]
        ),
    ],
)
@pytest.mark.exhaustive_after(3)
def test_a_fault_at_shutdown_sets_the_exit_status(tiny_checkpoint, kind, ranks):
    flags = [f"--tensor-parallel-size={ranks}", *([f"--ple-fault=shutdown:{kind}"] if kind else [])]
    with Server(tiny_checkpoint("qwen4_exp"), *OFFLOAD, *flags) as server:
        [table] = tables(server)
        wait_until(lambda: server.metric("ple_table_memory_bytes") == table.memory_info().rss, 60)
        assert server.stop() == (1 if kind else 0), server.log
    begins = "error: the shutdown failed: plugin ple_offload: phase shutdown, rank 0: the table "
    assert [line[: len(begins)] for line in server.complaints] == ([begins] if kind else [])
    assert is_gone(table)


@pytest.mark.parametrize("fault", ["monitor:raise", "load:kill"])
@pytest.mark.slow_after(1)
def test_a_fault_at_the_start_gives_one_diagnostic(tiny_checkpoint, fault):
    result = run_host(
        "serve", tiny_checkpoint("gemma4"), "--port=0", *OFFLOAD, "--ple-fault", fault
    )
    result.stderr = "\n".join(line for line in result.stderr.splitlines() if " INFO " not in line)
    assert "plugin ple_offload: phase " in only_error(result)
