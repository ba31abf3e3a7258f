import errno
import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hookhost_kv_disk import KVDisk, Options
from hookhost_kv_disk.store import HEADER, BadFile
from hookspecs import CacheGroup, CacheLayout, ConfigError, Lease
from hookspecs.testing import FakeEngine, FakeWorker, Server, make_request, wait_until

BLOCK, BLOCKS, WIDTH = 4, 16, 50_000
LAYOUT = CacheLayout(BLOCK, [CacheGroup(name, "attention", BLOCKS) for name in ("a", "b")])
FILE_BYTES = HEADER.size + 4 * WIDTH + 2 * 8  # Five fit into a MiB.


class Halves(ExitStack):
    """One run of a server: the plugin's two halves, on a cache of random numbers."""

    def __init__(self, folder, megabytes=100, layout=LAYOUT, timeout=10):
        super().__init__()
        self.engine, worker = FakeEngine(), self.enter_context(FakeWorker())
        self.caches = {"a": torch.randn(BLOCKS, WIDTH), "b": torch.randn(BLOCKS, 2, 4).bfloat16()}
        plugin = KVDisk(Options(folder, megabytes, kv_disk_timeout=timeout))
        self.transport = plugin.host_kv_transport(worker, layout, self.caches)
        self.connector = plugin.host_kv_connector(self.engine, layout, [self.transport.handshake()])

    def save(self, view):
        lease = lease_of(0, len(view.request.prompt_token_ids) - 1)
        self.transport.export(lease, self.connector.export(view, lease).ticket).result()

    def load(self, view, start=0):
        lease = lease_of(start, self.connector.match(view))
        self.transport.load(lease, self.connector.load(view, lease).ticket).result()


def lease_of(start, end):
    blocks = range(start // BLOCK, -(-end // BLOCK))
    return Lease(0, start, end, {"a": blocks, "b": blocks})


def prompt(blocks, token=1, salt=None):
    return SimpleNamespace(request=make_request([token] * (blocks * BLOCK + 1), cache_salt=salt))


def files(folder):
    return sorted(folder.glob("rank-*/*.kv"))


def test_the_leased_blocks_come_back_after_a_restart(tmp_path):
    with Halves(tmp_path) as first:
        first.save(prompt(3))
    with Halves(tmp_path) as second:
        assert second.connector.match(prompt(5)) == 3 * BLOCK
        second.load(prompt(5), start=BLOCK)
    for group, cache in second.caches.items():
        same = [n for n in range(BLOCKS) if cache[n].equal(first.caches[group][n])]
        assert same == [1, 2]


def test_a_folder_that_was_removed_is_made_again(tmp_path):
    with Halves(tmp_path / "kv") as run:
        shutil.rmtree(tmp_path / "kv")
        run.save(prompt(2))
        run.load(prompt(2))
        assert len(files(tmp_path / "kv")) == 2


def test_while_the_disk_hangs_other_jobs_fail_and_so_free_their_blocks(tmp_path):
    with Halves(tmp_path, timeout=0.1) as run:
        run.save(prompt(1))
        [file] = files(tmp_path)
        file.unlink()
        os.mkfifo(file)
        lease = lease_of(0, BLOCK)
        stuck = run.transport.load(lease, run.connector.load(prompt(1), lease).ticket)
        save = run.transport.export(lease, run.connector.export(prompt(1, 2), lease).ticket)
        try:
            assert "the disk has been stuck" in str(save.exception(60))
        finally:
            os.close(os.open(file, os.O_WRONLY))
        assert stuck.exception(60)
        run.save(prompt(2, 3))
        run.load(prompt(2, 3))


def test_other_tokens_salts_and_weights_match_nothing(tmp_path):
    with Halves(tmp_path) as run:
        run.save(prompt(2))
        assert run.connector.match(prompt(2, token=2)) == 0
        assert run.connector.match(prompt(2, salt="other")) == 0
        run.engine.weights = "new weights"
        assert run.connector.match(prompt(2)) == 0
        lease = lease_of(0, 2 * BLOCK)  # Matched before the weights changed.
        with pytest.raises(BadFile, match="No such file"):
            run.transport.load(lease, run.connector.load(prompt(2), lease).ticket).result()


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda own, other: own[:-1] + bytes([own[-1] ^ 1]), "checksum"),
        (lambda own, other: own[:1000], "checksum"),
        (lambda own, other: own + b"more", "checksum"),
        (lambda own, other: other, "checksum"),
        (lambda own, other: b"", "not a KV file"),
        (lambda own, other: bytes(len(own)), "not a KV file"),
        (lambda own, other: own[:8] + b"\x02" + own[9:], "has format 2"),
    ],
    ids=["flipped", "truncated", "longer", "swapped", "empty", "foreign", "newer"],
)
def test_bad_files_fail_one_load_and_are_then_replaced(tmp_path, spoil, reason):
    with Halves(tmp_path) as run:
        run.save(prompt(2))
    contents = [path.read_bytes() for path in files(tmp_path)]
    for path, own, other in zip(files(tmp_path), contents, reversed(contents), strict=True):
        path.write_bytes(spoil(own, other))
    with Halves(tmp_path) as run:
        with pytest.raises(BadFile, match=reason):
            run.load(prompt(2))
        run.save(prompt(2))
        run.load(prompt(2))


def test_the_bound_holds_and_the_ends_of_the_oldest_prompts_go_first(tmp_path):
    def kept(run):
        return [run.connector.match(prompt(9, token)) // BLOCK for token in (1, 2, 3)]

    with Halves(tmp_path, megabytes=1) as run:
        run.save(prompt(9, 1))
        assert kept(run) == [5, 0, 0]
        run.save(prompt(2, 2))
        run.save(prompt(3, 1))
    with Halves(tmp_path, megabytes=1) as run:
        assert kept(run) == [3, 2, 0]
        run.save(prompt(3, 3))
        assert kept(run) == [2, 0, 3]
    assert [path.stat().st_size for path in files(tmp_path)] == [FILE_BYTES] * 5


def test_a_full_disk_leaves_no_file_and_does_no_lasting_harm(tmp_path, monkeypatch):
    def write_half(path, data):
        with path.open("wb") as file:
            file.write(data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    with Halves(tmp_path) as run:
        with monkeypatch.context() as patch:
            patch.setattr(Path, "write_bytes", write_half)
            with pytest.raises(OSError, match="No space"):
                run.save(prompt(2))
        assert not [*(tmp_path / "rank-0").iterdir()]
        with pytest.raises(BadFile):
            run.load(prompt(2))
        run.save(prompt(2))
        run.load(prompt(2))


def test_a_start_removes_unfinished_files_and_no_others(tmp_path):
    (folder := tmp_path / "rank-0").mkdir()
    for name in "0" * 64 + ".part", "notes.part", "notes.kv":
        (folder / name).write_bytes(bytes(2**20))
    with Halves(tmp_path, megabytes=1) as run:
        run.save(prompt(5))
    assert {path.name for path in folder.iterdir() if len(path.stem) < 64} == {
        "notes.part",
        "notes.kv",
    }
    assert len([*folder.iterdir()]) == 2 + 5


def test_what_cannot_work_is_refused_at_the_start(tmp_path):
    with pytest.raises(ConfigError, match="--kv-disk-path must name"):
        KVDisk(Options()).host_check_config()
    with Halves(tmp_path), pytest.raises(ConfigError, match="in use by another server"):
        Halves(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="Not a directory"):
        Halves(tmp_path / "file")
    with pytest.raises(ConfigError, match="recurrent"):
        Halves(tmp_path, layout=CacheLayout(BLOCK, [CacheGroup("state", "recurrent", 2)]))


@pytest.mark.slow
def test_two_ranks_answer_alike_from_the_disk_and_from_a_spoilt_one(tiny_checkpoint, tmp_path):
    flags = ["--plugins", "kv_disk", "--kv-disk-path", str(tmp_path), "--admin"]
    flags += ["--tensor-parallel-size", "2", "--threads", "1"]

    def ask(server):
        server.http.post("/reset_prefix_cache").raise_for_status()
        reply = server.complete(list(range(10, 210)), seed=1, logprobs=5)
        wait_until(lambda: server.metric("kv_cache_usage_perc") == 0)
        return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    with Server(tiny_checkpoint(), *flags) as server:
        computed, cached = ask(server)
        assert cached == 0
    with Server(tiny_checkpoint(), *flags) as server:
        assert ask(server) == (computed, 192)
        of_rank_1 = files(tmp_path)[-1]
        of_rank_1.write_bytes((tmp_path / "rank-0" / of_rank_1.name).read_bytes())
        assert ask(server) == (computed, 0)
        assert "fails its checksum" in server.log
        assert ask(server) == (computed, 192)
